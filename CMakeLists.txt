cmake_minimum_required(VERSION 3.18)
project(feedline LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

# The module relies on the GIL, which free-threaded Python would turn on for the whole process to
# load it. The Python twins serve there.
if(Python_SOABI MATCHES "^(cpython-|cp)[0-9]+t")
  message(STATUS "Free-threaded Python: the native module is not built")
  return()
endif()

find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS native/*.cpp)
nanobind_add_module(_native NOMINSIZE ${sources})
install(TARGETS _native LIBRARY DESTINATION feedline)

# The module holds code of nanobind and of its hash map, whose licences must travel with it.
if(DEFINED SKBUILD_METADATA_DIR)
  set(licences "${SKBUILD_METADATA_DIR}/licenses")
  file(GLOB notice "${NB_DIR}/../nanobind-*.dist-info/licenses/LICENSE"
       "${NB_DIR}/../nanobind-*.dist-info/LICENSE")
  install(FILES ${notice} DESTINATION "${licences}/nanobind")

  set(header "${NB_DIR}/ext/robin_map/include/tsl/robin_map.h")
  if(EXISTS "${header}")
    file(READ "${header}" code)
    string(FIND "${code}" "#ifndef" end)
    string(SUBSTRING "${code}" 0 ${end} notice)
    file(WRITE "${CMAKE_BINARY_DIR}/robin_map/LICENSE" "${notice}")
    install(FILES "${CMAKE_BINARY_DIR}/robin_map/LICENSE" DESTINATION "${licences}/robin_map")
  endif()
endif()
