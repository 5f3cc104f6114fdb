"""Where problems come from: the built-in ones, files, uploads and public sets. Free of torch."""
