// The gateway's own parts, each as { level, name, state, detail }. One with `trouble` has a sentence for the top.

import { bytes, count, duration, number, percent } from "./format.js";
import { href } from "./page.js";
import { grewLately, rejectsIn, total } from "./state.js";

const each = (things, describe) => Object.entries(things ?? {}).map(([name, thing]) => describe(name, thing));

function source(name, { connected, problem, url }) {
  const part = { name: `Source ${name}`, state: connected ? "Connected" : "Not connected", detail: problem ?? url };
  if (connected && !problem) return { ...part, level: "ok" };
  return { ...part, level: "warning", trouble: `Source ${name} ${connected ? "has a problem" : "is not connected"}.` };
}

function peer(name, { state, problem, lag_seconds: lag, unsent }) {
  const part = { name: `Peer ${name}`, state, detail: problem ?? `${duration(lag)} behind, ${number(unsent)} to send` };
  if (state === "invited") return { ...part, level: "idle", detail: "It has not joined yet" };
  if (state === "connected") return { ...part, level: "ok", detail: lag < 1 ? "Up to date" : part.detail };
  return { ...part, level: "warning", trouble: `Peer ${name} is ${state}.` };
}

function membership({ name, state, problem }) {
  const trouble = `This gateway, ${name}, is not replicating as it should.`;
  return problem && { level: "warning", name: "Replication", state, detail: problem, trouble };
}

function drain(name, { problem, failing_seconds: seconds, from }) {
  const [waiting, aside] = [total(from, "waiting"), total(from, "set_aside")];
  const detail = `${count(waiting, "row")} waiting${aside ? `, ${number(aside)} set aside` : ""}`;
  const part = { name: `Drain ${name}`, level: "ok", state: "Delivering", detail };
  if (!problem) return part;
  const [state, trouble] = [`Failing for ${duration(seconds ?? 0)}`, `Drain ${name} is not delivering.`];
  return { ...part, level: "warning", state, detail: `${problem} (${detail})`, trouble };
}

function disk({ state, problem, used_bytes: used, budget_bytes: budget }) {
  const share = used / budget;
  const filled = share < 0.01 ? "Under 1% used" : `${percent(share)} used`;
  const part = { name: "Disk", level: "ok", state: filled, detail: `${bytes(used)} of ${bytes(budget)}` };
  if (state === "ok") return part;
  const [level, word] = state === "full" ? ["critical", "full"] : ["warning", "running low"];
  return { ...part, level, state: word, detail: problem, trouble: `The disk is ${word}.` };
}

function stream(name, { paused, held }) {
  const part = { name: `Stream ${name}`, detail: `${count(held, "event")} held`, href: href("pipelines") };
  if (paused) return { ...part, level: "warning", state: "Paused", trouble: `Stream ${name} is paused.` };
  return held > 0 && { ...part, level: "info", state: "Catching up" };
}

function model(name, { live, trial, candidate, trouble, drifted }) {
  const trying = candidate ? `Version ${candidate} is in ${trial}` : trial ? "On probation" : `Version ${live}`;
  const part = { name: `Model ${name}`, level: "ok", state: "Live", detail: trying, href: href("models") };
  if (!live) return { ...part, level: "idle", state: "Not trained", detail: "It gives no scores yet" };
  if (trouble) return { ...part, level: "warning", state: "Taken back", detail: trouble };
  return drifted?.length ? { ...part, level: "warning", state: "Drifting", detail: drifted.join(", ") } : part;
}

function rejects(status) {
  const rejected = rejectsIn(status);
  const part = { name: "Rejects", detail: "Since the gateway started", href: href("rejects") };
  if (!grewLately(rejectsIn)) return { ...part, level: rejected ? "info" : "ok", state: rejected ? number(rejected) : "None" };
  return { ...part, level: "warning", state: number(rejected), trouble: "Events were rejected in the last minute." };
}

function listener({ connections, url }) {
  return { name: "MQTT", level: connections ? "ok" : "idle", state: count(connections, "connection"), detail: url };
}

export function health(status) {
  const trouble = "The gateway is not acknowledging events.";
  return [
    status.stalled && { level: "critical", name: "Gateway", state: "Stalled", detail: status.stalled, trouble },
    status.mqtt && listener(status.mqtt),
    ...each(status.sources, source),
    status.peers && membership(status.peers),
    ...each(status.peers?.members, peer),
    ...each(status.drains, drain),
    ...each(status.models, model),
    disk(status.disk),
    rejects(status),
    ...each(status.streams, stream),
  ].filter(Boolean);
}
