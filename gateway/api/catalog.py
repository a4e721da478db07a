"""Every route: the role that it needs, its name in the audit trail, and what OpenAPI says of it."""

import re
from functools import lru_cache

from aiohttp import web

from gateway.access.audit import Entry
from gateway.api import access, answers, drains, models, operations, peers
from gateway.api.answers import Object
from gateway.api.events import EventQuery
from gateway.api.route import Route
from gateway.api.sql import CSV, JSON_LINES, Query
from gateway.api.url_queries import AlarmsQuery, HistoryQuery, LiveQuery, RejectsQuery, TableQuery, WhyQuery
from gateway.rules.rule import ListedRule, Rule

EVENTS = Route("POST", "/v1/streams/{name}", "operate", "Post an event, or a list of them", Object, query=EventQuery)
WEBSOCKET = Route("GET", "/v1/live", "read", "Subscribe to live state over a WebSocket")

# fmt: off
ROUTES = (
    Route("GET", "/", None, "The console", gives=("text/html",)),
    Route("GET", "/console/{file}", None, "One of the console's files", gives=("*/*",)),
    Route("GET", "/healthz", None, "Whether events are being acknowledged", answers.Health),
    Route("GET", "/metrics", "read", "Metrics for Prometheus", gives=("text/plain",)),
    Route("GET", "/v1/openapi.json", "read", "This description", Object),
    Route("GET", "/v1/status", "read", "The state of everything, and counts since the start", answers.Status),
    Route("POST", "/v1/reload", "admin", "Read the configuration again", answers.Reloaded, "reload"),

    Route("GET", "/v1/session", "read", "Whose token this is", access.Identity),
    Route("POST", "/v1/session", None, "Exchange a link's code for a session's token", access.Session, "sign in",
          access.SignIn),
    Route("DELETE", "/v1/session", "read", "End this session", answers.Ended, "sign out"),
    Route("POST", "/v1/session/links", "read", "Make a link that signs in, with at most the caller's role",
          access.Link, "link create", access.NewLink),
    Route("GET", "/v1/tokens", "admin", "List the tokens", list[access.Token]),
    Route("POST", "/v1/tokens", "admin", "Make a token, which is shown only now", access.MadeToken, "token create",
          access.NewToken),
    Route("DELETE", "/v1/tokens/{name}", "admin", "Revoke a token and its sessions", answers.Revoked, "token revoke"),
    Route("GET", "/v1/audit", "admin", "Who changed what, newest first", list[Entry], query=access.AuditQuery),

    Route("POST", "/v1/sql", "read", "Run read-only SQL", body=Query, gives=(JSON_LINES, CSV)),
    Route("GET", "/v1/site", "read", "What the site consists of", Object),
    Route("GET", "/v1/history/{name}", "read", "The last rows of one key, oldest first", answers.History,
          query=HistoryQuery),
    WEBSOCKET,
    Route("GET", "/v1/live/{name}", "read", "Follow live state as server-sent events", query=LiveQuery,
          gives=("text/event-stream", JSON_LINES)),

    EVENTS,
    Route("POST", "/v1/streams/{name}/pause", "operate", "Hold a stream's events", answers.StreamState, "stream pause"),
    Route("POST", "/v1/streams/{name}/resume", "operate", "Decide the held events, and then new ones",
          answers.StreamState, "stream resume"),
    Route("POST", "/v1/streams/{name}/skip", "operate", "Move the oldest held events to the rejects",
          answers.StreamState, "stream skip", operations.Skip),
    Route("GET", "/v1/rejects", "read", "List rejected events, newest first", list[answers.Reject], query=RejectsQuery),
    Route("POST", "/v1/rejects/retry", "operate", "Run rejected events again", answers.Retried, "rejects retry",
          operations.Retry),
    Route("POST", "/v1/tables/{name}", "admin", "Insert a file's rows whose keys are missing", answers.Loaded,
          "table load", query=TableQuery, is_upload=True),

    Route("GET", "/v1/alarms", "read", "List the open alarms, or all", list[answers.Alarm], query=AlarmsQuery),
    Route("POST", "/v1/alarms/{name}/ack", "operate", "Acknowledge alarms", answers.Acknowledged, "alarms ack",
          operations.Acknowledge),
    Route("GET", "/v1/alarms/{name}/why", "read", "The row and the inputs that raised an alarm", Object,
          query=WhyQuery),
    Route("GET", "/v1/rules", "read", "List the alarm rules", list[ListedRule]),
    Route("POST", "/v1/rules/preview", "read", "What a rule would have raised on the hot rows", Object, body=Rule),
    Route("PUT", "/v1/rules/{name}", "operate", "Add or change an alarm rule", ListedRule, "rule set", Rule),
    Route("DELETE", "/v1/rules/{name}", "operate", "Remove a rule, or go back to the file's", answers.Removed,
          "rule remove"),

    Route("GET", "/v1/models", "read", "List the models and their versions", list[answers.Model]),
    Route("POST", "/v1/models/{name}", "admin", "Deliver a bundle", answers.Model, "model push", query=models.Push,
          is_upload=True),
    Route("POST", "/v1/models/{name}/promote", "operate", "Let a version decide", answers.Model, "model promote",
          models.Promote),
    Route("POST", "/v1/models/{name}/rollback", "operate", "End a trial, or go back a version", answers.Model,
          "model rollback"),

    Route("GET", "/v1/peers", "read", "The site and its members, or null", Object | None),
    Route("POST", "/v1/peers/create", "admin", "Start a site", Object, "peer create", peers.Member),
    Route("POST", "/v1/peers/invite", "admin", "Make a secret invitation", answers.Invitation, "peer invite",
          peers.Member),
    Route("POST", "/v1/peers/join", "admin", "Join a site", Object, "peer join", peers.Join),
    Route("POST", "/v1/peers/remove", "admin", "Lock a gateway out", Object | None, "peer remove", peers.Remove),

    Route("POST", "/v1/drains/flush", "operate", "Send all that is waiting", answers.Flushed, "drain flush",
          drains.Flush),
    Route("POST", "/v1/drains/{name}/retry", "operate", "Send the rows that were set aside again", answers.Retrying,
          "drain retry"),
    Route("POST", "/v1/drains/{name}/discard", "admin", "Delete the rows that were set aside", answers.Discarded,
          "drain discard"),
)
# fmt: on


def pattern_of(path: str) -> str:
    return re.sub(r"\{[^}]*\}", "{}", path)


_BY_PATTERN = {(route.method, pattern_of(route.path)): route for route in ROUTES}
# Only those with a token learn which routes there are.
_NOWHERE = Route("*", "(no such route)", "read", "")


def route_of(request: web.Request) -> Route:
    resource = request.match_info.route.resource
    return _NOWHERE if resource is None else _find(request.method, resource.canonical)


@lru_cache(maxsize=256)
def _find(method: str, path: str) -> Route:
    method = "GET" if method == "HEAD" else method
    unlisted = Route(method, path, "admin", "", action=None if method == "GET" else f"{method} {path}")
    return _BY_PATTERN.get((method, pattern_of(path)), unlisted)
