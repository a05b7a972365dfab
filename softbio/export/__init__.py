"""Export models to ONNX, and deploy the app to a Hugging Face Space."""
