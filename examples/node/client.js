// Streams the answer to a prompt: node client.js "Why is the sky blue?"

import { parseArgs } from "node:util";
import { bearer, connect, InferenceService } from "./protos.js";

const { values: options, positionals: words } = parseArgs({
  allowPositionals: true,
  options: {
    "control-plane": { type: "string", default: "127.0.0.1:50051" },
    model: { type: "string" },
  },
});

const client = connect(InferenceService, options["control-plane"]);
const request = { model: options.model, messages: [{ role: "user", content: words.join(" ") }] };
try {
  let engine, tokens;
  for await (const output of client.streamChat(request, bearer(process.env.TOKENPLANE_API_KEY))) {
    for (const choice of output.choices) process.stdout.write(choice.text ?? "");
    engine ??= output.origin?.engine;
    tokens = output.usage?.completionTokens ?? tokens;
  }
  console.log(`\n(${tokens} tokens from ${engine})`);
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  client.close();
}
