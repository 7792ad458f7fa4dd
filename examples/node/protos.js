// Loads the tokenplane.v1 services from their .proto files.

import path from "node:path";
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const exported = fileURLToPath(new URL("../../dist/proto", import.meta.url));
const definition = protoLoader.loadSync(
  ["tokenplane/v1/engine.proto", "tokenplane/v1/inference.proto"],
  {
    includeDirs: (process.env.PROTO_PATH ?? exported).split(path.delimiter),
    // Ids are 64-bit, which a JavaScript number cannot hold.
    longs: String,
    enums: String,
    arrays: true,
    oneofs: true,
  },
);

export const { EngineService, InferenceService } =
  grpc.loadPackageDefinition(definition).tokenplane.v1;

export function connect(Service, address) {
  return new Service(address, grpc.credentials.createInsecure(), { "grpc.enable_http_proxy": 0 });
}

export function bearer(secret) {
  const metadata = new grpc.Metadata();
  if (secret) metadata.set("authorization", `Bearer ${secret}`);
  return metadata;
}
