"""The only code that imports a framework, and only when its adapter is called."""
