"""One module for each problem format. Each turns a problem's files into a `Task`."""
