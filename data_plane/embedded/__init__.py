"""A Llama-family engine on onnxruntime, small enough for any laptop."""
