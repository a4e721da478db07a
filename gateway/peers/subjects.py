"""The names that gateways use in NATS. They are part of the protocol.

Each member has an account, which is a star: its own server is the hub, and the others dial in as leaves. Only the
owner publishes there, apart from the requests in `peer_may_publish`. So the account says who sent a message.
"""

LOG = "log"
ASKS = "ask.*"


def stream(origin: int) -> str:
    return f"o{origin:012x}"


def notes(addressee: str) -> str:
    return f"note.{addressee}"


def ask(asker: str) -> str:
    return f"ask.{asker}"


def answers(asker: str) -> str:
    """A prefix. The asker's origin and a number follow, so that a clone gets none of the original's answers."""
    return f"answer.{asker}."


def pull(origin: int, consumer: str) -> str:
    return f"pull.{stream(origin)}.{consumer}"


def peer_may_publish(origin: int, peer: str) -> list[str]:
    return [ask(peer), pull(origin, "*")]


def peer_may_subscribe(peer: str) -> list[str]:
    return [LOG, notes(peer), f"{answers(peer)}>"]
