// An engine that answers with the prompt's words in reverse order, one word per step.

import os from "node:os";
import { setTimeout as sleep } from "node:timers/promises";
import { parseArgs } from "node:util";
import grpc from "@grpc/grpc-js";
import { bearer, connect, EngineService } from "./protos.js";

const STEP_MS = 10;
const RECONNECT_MS = 500;
const NO_TOKEN = -1;

const { values: options } = parseArgs({
  options: {
    "control-plane": { type: "string", default: "127.0.0.1:50051" },
    name: { type: "string", default: `node-${os.hostname()}-${process.pid}` },
  },
});

// The engine is the source of truth for its own state, and reports it on each new link.
const condition = { drained: false, paused: false };
const profile = {
  name: options.name,
  kind: "node",
  models: [{ name: "reverser" }],
  abilities: { resumes: true },
  weightsVersion: "",
};

class Link {
  attempts = new Map();
  fragments = new Map();
  // Results of commands that complete only when no attempt is running.
  waitingForIdle = [];

  constructor(stream) {
    this.stream = stream;
  }

  // Serves the link until the stream ends. Its attempts are dropped with it.
  async run() {
    const timers = [setInterval(() => this.step(), STEP_MS)];
    try {
      this.stream.write({ hello: { protocolVersion: 1, profile }, heartbeat: { condition } });
      for await (const frame of this.stream) {
        if (frame.welcome) {
          const { seconds = 0, nanos = 0 } = frame.welcome.heartbeatInterval;
          const beat = () => this.stream.write({ heartbeat: {} });
          timers.push(setInterval(beat, (seconds * 1e3 + nanos / 1e6) / 2));
          console.log(`${profile.name} is attached`);
        }
        this.read(frame);
      }
    } finally {
      timers.forEach(clearInterval);
    }
  }

  read(frame) {
    for (const start of frame.starts) this.start(start);
    for (const id of frame.cancels) {
      this.attempts.delete(id);
      this.fragments.delete(id);
    }
    for (const id of frame.pauses) Object.assign(this.attempts.get(id) ?? {}, { paused: true });
    for (const id of frame.unpauses) Object.assign(this.attempts.get(id) ?? {}, { paused: false });
    for (const command of frame.commands) this.execute(command);
    if (frame.fragment) this.join(frame.fragment);
  }

  join({ id, data = Buffer.alloc(0), last }) {
    const pieces = [...(this.fragments.get(id) ?? []), data];
    if (!last) return void this.fragments.set(id, pieces);
    this.fragments.delete(id);
    this.read(EngineService.service.Attach.responseDeserialize(Buffer.concat(pieces)));
  }

  start({ id, request: { chat, completion } }) {
    const refuse = (code, message) =>
      this.stream.write({ step: { events: [{ id, end: { error: { code, message } } }] } });
    const { sampling = {}, resume, prompts = [] } = chat ?? completion;
    if (condition.drained || condition.paused) {
      return refuse(grpc.status.RESOURCE_EXHAUSTED, "the engine takes no new work");
    }
    const prompt = chat ? chat.messages.at(-1)?.content : prompts[0]?.text;
    if (prompt === undefined || prompts.length > 1 || sampling.n > 1) {
      return refuse(grpc.status.INVALID_ARGUMENT, "this engine needs one text and n = 1");
    }
    const words = (prompt.match(/\S{1,100}/gu) ?? []).reverse();
    const limit = sampling.maxCompletionTokens ?? sampling.maxTokens ?? Infinity;
    const { text = "", finishReason } = resume?.choices[0] ?? {};
    const sent = text.match(/\S+/g)?.length ?? 0;
    this.attempts.set(id, { words, limit, sent, finished: Boolean(finishReason) });
  }

  // One frame holds the deltas and events of all attempts.
  step() {
    const step = { ids: [], texts: [], tokenIds: [], events: [] };
    for (const [id, attempt] of this.attempts) {
      const { words, limit, sent, paused, finished } = attempt;
      if (paused) continue;
      if (sent < Math.min(words.length, limit)) {
        step.ids.push(id);
        step.texts.push((sent ? " " : "") + words[attempt.sent++]);
        step.tokenIds.push(NO_TOKEN);
        continue;
      }
      const position = step.ids.length;
      const choices = [{ index: 0, finishReason: sent < words.length ? "length" : "stop" }];
      const promptTokens = words.length;
      const usage = { promptTokens, completionTokens: sent, totalTokens: promptTokens + sent };
      if (!finished) step.events.push({ id, position, output: { choices } });
      step.events.push({ id, position, end: { usage } });
      this.attempts.delete(id);
    }
    const results = this.attempts.size ? [] : this.waitingForIdle.splice(0);
    if (step.ids.length || step.events.length) this.stream.write({ step });
    if (results.length) this.stream.write({ results });
  }

  execute(command) {
    const { id, action } = command;
    if (action === "drain" || action === "resume") condition.drained = action === "drain";
    else if (action === "pause" || action === "unpause") condition.paused = action === "pause";
    else if (action !== "clearCache" && action !== "check") {
      const error = { code: grpc.status.UNIMPLEMENTED, message: `this engine has no ${action}` };
      return this.stream.write({ results: [{ id, error }] });
    }
    const { wait, weightsVersion = profile.weightsVersion } = command[action];
    profile.weightsVersion = weightsVersion;
    if (wait) this.waitingForIdle.push({ id });
    this.stream.write({ heartbeat: { profile, condition }, results: wait ? [] : [{ id }] });
  }
}

const FINAL = [grpc.status.ALREADY_EXISTS, grpc.status.UNAUTHENTICATED];
while (!process.exitCode) {
  const client = connect(EngineService, options["control-plane"]);
  try {
    await new Link(client.attach(bearer(process.env.TOKENPLANE_ENGINE_SECRET))).run();
  } catch (error) {
    console.error(error.message);
    if (FINAL.includes(error.code)) process.exitCode = 1;
  }
  client.close();
  await sleep(RECONNECT_MS);
}
