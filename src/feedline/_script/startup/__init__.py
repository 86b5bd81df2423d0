"""On the path of a script under check, so that it holds nothing but `sitecustomize`."""
