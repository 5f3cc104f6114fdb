"""`kernelloop serve`: the web application and the process around it."""
