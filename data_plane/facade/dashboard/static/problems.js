// The list of current problems, most severe first.

import { byId, setLines } from "./page.js";
import { awaited, clock, counted } from "./format.js";

export const FAULTY = ["unhealthy", "stalled", "tripped"];

export function showProblems(fleet) {
  const lines = [
    ...[...new Set(failures(fleet))].map((text) => ({ text, tone: "bad" })),
    ...[...warnings(fleet)].map((text) => ({ text, tone: "wary" })),
  ];
  const calm = fleet.engines.length
    ? { text: "Nothing is wrong.", tone: "good" }
    : { text: "The fleet has no engine yet.", tone: "wary" };
  setLines(byId("problems"), lines.length ? lines : [calm]);
}

function* failures({ missed, replicas, configProblems, models, lost, upstreams, engines }) {
  for (const { replica, error } of missed) yield `The replica ${replica} is left out: ${error}`;
  for (const { name, storeError } of replicas) {
    if (storeError) yield `${name} cannot use the store: ${storeError}`;
  }
  for (const { process, state } of configProblems) {
    if (state.error) yield `${process} keeps its earlier settings: ${state.error}`;
  }
  for (const { name, readyEngines, engines, demandEngines } of models) {
    if (!readyEngines && (engines || demandEngines)) yield `${name} has no ready engine`;
  }
  for (const { name, time, cause } of lost.toReversed()) {
    yield `${name} was lost at ${clock(time)}: ${cause}`;
  }
  const down = upstreams.filter((upstream) => upstream.state === "down");
  for (const { url, reason } of down) yield `The upstream ${url} is down: ${reason}`;
  for (const { profile, state, condition } of engines) {
    if (!FAULTY.includes(state) || down.some(({ engine }) => engine === profile.name)) continue;
    yield [`${profile.name} is ${state}`, condition?.trouble].filter(Boolean).join(": ");
  }
}

function* warnings({ models, configProblems, engines }) {
  for (const { name, waits, recent } of models) {
    for (const { reason, requests } of waits) {
      yield `${name} has ${counted(requests, "request")} waiting for ${awaited(reason)}`;
    }
    if (recent?.failures) {
      yield `${counted(recent.failures, "request")} to ${name} failed in the last five minutes`;
    }
  }
  for (const { process, state } of configProblems) {
    const keys = state.needsRestart.join(", ");
    if (keys) yield `${process} needs a restart for ${keys}`;
  }
  for (const { profile, withoutPartner } of engines) {
    if (withoutPartner) yield `${profile.name} has no prefill or decode engine to pair with`;
  }
}
