"""Networks in files: xpnn's own format, and ONNX."""
