version: v2
modules:
  - path: proto
    lint:
      use: [STANDARD, COMMENTS]
      # A unary and a streamed call take the same request, every call answers in Outputs, and a
      # stored response goes in as it comes out.
      ignore_only:
        RPC_REQUEST_RESPONSE_UNIQUE: [proto/tokenplane/v1/inference.proto, proto/tokenplane/v1/response.proto]
        RPC_REQUEST_STANDARD_NAME: [proto/tokenplane/v1/inference.proto, proto/tokenplane/v1/response.proto]
        RPC_RESPONSE_STANDARD_NAME: [proto/tokenplane/v1/inference.proto, proto/tokenplane/v1/response.proto]
    breaking:
      # FILE, except that a field may be deleted if its number and its name are reserved.
      use:
        - FILE
        - FIELD_NO_DELETE_UNLESS_NUMBER_RESERVED
        - FIELD_NO_DELETE_UNLESS_NAME_RESERVED
      except: [FIELD_NO_DELETE]
  # Google's protos, staged from googleapis-common-protos by `make stubs`.
  - path: .build/imports
    lint:
      ignore: [.build/imports]
    breaking:
      ignore: [.build/imports]
