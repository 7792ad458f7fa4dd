"""The JSON of OpenAI's API to protobuf and back, without loss."""
