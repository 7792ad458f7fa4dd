# Go stubs: `buf generate`, with protoc-gen-go and protoc-gen-go-grpc on the PATH.
# Set go_package_prefix to the import path that the output gets in your module.
version: v2
inputs:
  - directory: proto
managed:
  enabled: true
  override:
    - file_option: go_package_prefix
      path: tokenplane
      value: example.com/your/module/gen
plugins:
  - local: protoc-gen-go
    out: dist/go
    opt: paths=source_relative
  - local: protoc-gen-go-grpc
    out: dist/go
    opt: paths=source_relative
