// The answer to "is anything wrong?", as { level, sentence, detail }.

import { count, duration, milliseconds, number, roughly, time } from "../lib/format.js";
import { health } from "../lib/health.js";
import { link } from "../lib/live.js";
import { eventsIn, grewLately, rate, state } from "../lib/state.js";
import { best } from "../lib/steady.js";
import { alarmSubject, alarmTitle, byUrgency, inFull, openAlarms } from "./alarms.js";

function aboutAlarms(alarms, worst) {
  const critical = alarms.filter((alarm) => alarm.severity === "critical").length;
  if (alarms.length > 1) {
    const share = critical === alarms.length ? "all" : number(critical);
    return `${number(alarms.length)} alarms are open${critical ? `, ${share} of them critical` : ""}.`;
  }
  const kind = worst.severity === "critical" ? "a critical alarm" : "an alarm";
  const subject = (!worst.name.startsWith("_") && alarmSubject(worst)) || null;
  return subject ? `${subject} has ${kind}: ${alarmTitle(worst)}.` : `There is ${kind}: ${inFull(worst)}.`;
}

function calm(status) {
  if (!Object.keys(status.streams).length) {
    return { level: "idle", sentence: "This site has no streams yet.", detail: "Add one to gateway.toml, and run gateway reload." };
  }
  if (!eventsIn(status)) {
    const detail = `None since the gateway started, ${duration(status.uptime_seconds)} ago.`;
    return { level: "idle", sentence: "No alarms, but no events have arrived.", detail };
  }
  const isQuiet = rate(eventsIn) === 0 && !grewLately(eventsIn);
  const detail = `No alarm is open, and ${isQuiet ? "no events are arriving just now" : "every part is working"}.`;
  return { level: "ok", sentence: "Nothing is wrong.", detail };
}

export function verdict() {
  if (link.state === "lost") {
    const detail = link.heardAt ? `It was last heard at ${time(link.heardAt)}.` : "It has not answered yet.";
    return { level: "idle", sentence: "Unknown: the gateway cannot be reached.", detail };
  }
  if (state.alarms.error) return { level: "warning", sentence: "The alarms cannot be read.", detail: state.alarms.error };
  if (link.state !== "live" || !state.alarms.isReady) return { level: "idle", sentence: "Checking…", detail: "" };
  const alarms = openAlarms();
  const [worst] = best(alarms, 1, byUrgency);
  const troubles = health(state.status).filter((part) => part.trouble);
  const grave = troubles.find((part) => part.level === "critical");
  const others = (first) => troubles.filter((part) => part !== first).map((part) => part.trouble);
  if (worst && !grave) {
    const waiting = alarms.filter((alarm) => !alarm.acknowledged_at).length;
    const seen = waiting ? `${number(waiting)} not yet acknowledged.` : "All are acknowledged.";
    const alone = `Since ${time(worst.raised_at)}, and ${waiting ? "not yet " : ""}acknowledged.`;
    const detail = [alarms.length > 1 ? `First: ${inFull(worst)}. ${seen}` : alone, ...others()].join(" ");
    const level = worst.severity === "info" && troubles.length ? "warning" : worst.severity;
    return { level, sentence: aboutAlarms(alarms, worst), detail };
  }
  const first = grave ?? troubles[0];
  if (!first) return calm(state.status);
  const open = alarms.length ? `${count(alarms.length, "alarm is", "alarms are")} open.` : "No alarm is open.";
  return { level: first.level, sentence: first.trouble, detail: [...others(first), open].join(" ") };
}

export function vitals({ latency, uptime_seconds: uptime }) {
  return [
    ["Events a second", roughly(rate(eventsIn))],
    ["Latency, p99", milliseconds(latency?.p99_ms)],
    ["Running for", duration(uptime)],
  ];
}
