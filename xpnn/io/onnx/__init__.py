"""Export to ONNX. Importing any of its modules needs the `onnx` extra."""

try:
    import onnx  # noqa: F401
except ModuleNotFoundError:
    raise ModuleNotFoundError("export_onnx needs: pip install 'xpnn[onnx]'", name="onnx") from None
