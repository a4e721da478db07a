// Requests to the gateway, and who is signed in.

const STORED = "edge-gateway.token";
const ROLES = ["read", "operate", "admin"];
const LONG_INTEGER = /[:,[]\s*-?\d{16,}[,\]}]/;
const UNREACHABLE = "The gateway does not answer.";

export const session = { token: localStorage.getItem(STORED), name: "", role: "read", clockAhead: 0, onEnd() {} };

export function keepToken(token) {
  session.token = token;
  if (token) localStorage.setItem(STORED, token);
  else localStorage.removeItem(STORED);
}

/** Why this user may not, or null. */
export function refusal(role) {
  if (ROLES.indexOf(session.role) >= ROLES.indexOf(role)) return null;
  return `This needs the ${role} role, and you are signed in with ${session.role}.`;
}

export class Failure extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

/** An id with more digits than a number holds becomes text, which the gateway takes back as a key. */
export function parse(text) {
  if (!LONG_INTEGER.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, { source } = {}) =>
    !Number.isSafeInteger(value) && /^-?\d+$/.test(source ?? "") ? source : value,
  );
}

/** path`alarms/${name}/ack` escapes the name. */
export const path = (parts, ...names) => String.raw({ raw: parts }, ...names.map(encodeURIComponent));

export function query(values) {
  const pairs = Object.entries(values).flatMap(([name, value]) => [value].flat().map((each) => [name, each]));
  const text = new URLSearchParams(pairs.filter(([, value]) => value != null)).toString();
  return text && `?${text}`;
}

export async function send(method, route, body, { accept, signal, token = session.token } = {}) {
  const headers = { Accept: accept ?? "application/json" };
  if (token) headers.Authorization = `Bearer ${token}`;
  if (body) headers["Content-Type"] = "application/json";
  const request = { method, headers, signal, body: body && JSON.stringify(body), cache: "no-store" };
  const response = await fetch(`v1/${route}`, request).catch(() => {
    throw new Failure(UNREACHABLE);
  });
  const stamped = Date.parse(response.headers.get("Date"));
  if (stamped >= 0) session.clockAhead = (stamped - Date.now()) / 1000;
  if (response.ok) return response;
  if (response.status === 401 && token && token === session.token) session.onEnd();
  const { error } = await response.json().catch(() => ({}));
  throw new Failure(error ?? `The gateway answered ${response.status}.`, response.status);
}

export async function ask(method, route, body, options) {
  return parse((await (await send(method, route, body, options)).text()) || "null");
}

export const get = (route, options) => ask("GET", route, undefined, options);
export const post = (route, body = {}) => ask("POST", route, body);

/** It stops reading after `most` rows, and then `isCut` is true. */
export async function sql(text, { parameters, most = Infinity, signal } = {}) {
  const response = await send("POST", "sql", { sql: text, parameters }, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const result = { rows: [], isCut: false };
  let rest = "";
  let isWhole = false;
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    for (const line of lines.map(parse)) {
      if (line.error) throw new Failure(line.error);
      if (line.columns) Object.assign(result, line);
      else if (!Array.isArray(line)) isWhole = true;
      else if (result.rows.length < most) result.rows.push(line);
      else return reader.cancel().then(() => ({ ...result, isCut: true }));
    }
  }
  if (!isWhole) throw new Failure("The answer broke off.");
  return result;
}

export const quoted = (name) => `"${name.replaceAll('"', '""')}"`;

export const asObjects = ({ columns, rows }) =>
  rows.map((row) => Object.fromEntries(columns.map((name, at) => [name, row[at]])));
