"""Who a client is, and which topics it may use."""

import hmac
import secrets
from collections.abc import Callable

from gateway.config.network import Mqtt, Permissions
from gateway.mqtt.hasher import Hasher
from gateway.mqtt.packets import Connect, ProtocolError, Reason
from gateway.passwords import hash_password, verify_password
from gateway.topics import is_level, matcher, overlap

# The entry under [mqtt.users] for certificate holders that have none of their own.
ANY_CERTIFICATE = "*"
_NOTHING = Permissions(publish=[], subscribe=[])


class Rights:
    """`user` is empty for an anonymous client. `may_publish` and `may_receive` are None if all is allowed."""

    def __init__(self, user: str, permissions: Permissions, by_password: bool = False) -> None:
        self.user, self.by_password = user, by_password
        self._readable = self._filters(permissions.subscribe)
        self.may_publish = self._test(self._filters(permissions.publish))
        self.may_receive = self._test(self._readable)

    def may_subscribe(self, topic_filter: str) -> bool:
        """A filter wider than the permission is granted, and gets only the permitted topics."""
        return self.may_receive is None or any(overlap(topic_filter, allowed) for allowed in self._readable)

    def _filters(self, patterns: list[str]) -> list[str]:
        fits = bool(self.user) and is_level(self.user)
        return [pattern.replace("{user}", self.user) for pattern in patterns if fits or "{user}" not in pattern]

    @staticmethod
    def _test(filters: list[str]) -> Callable[[bytes], object] | None:
        return None if "#" in filters else matcher(filters)


class Access:
    def __init__(self, config: Mqtt) -> None:
        self._hasher = Hasher()
        # A password that has passed once is known by a quick keyed digest, so that a fleet can share a user.
        self._key = secrets.token_bytes(32)
        self._verified: dict[str, bytes] = {}
        self._decoy = ""
        self.reconfigure(config)

    def reconfigure(self, config: Mqtt) -> None:
        self._config = config
        if config.users and not self._decoy:
            self._decoy = hash_password(self._key)

    def renewed(self, old: Rights) -> Rights:
        """After a reload. A client that would no longer be let in stays connected, and may do nothing."""
        config = self._config
        if old.by_password and old.user in config.users:
            return self.rights(old.user, by_password=True)
        if old.user and not old.by_password:
            return self.rights(old.user)
        is_anonymous = config.admits_anonymous and not (old.user and config.users)
        return Rights(old.user, config.anonymous if is_anonymous else _NOTHING, old.by_password)

    def rights(self, user: str, by_password: bool = False) -> Rights:
        users = self._config.users
        if not user:
            return Rights(user, self._config.anonymous)
        permissions = users.get(user) or users.get(ANY_CERTIFICATE) or (_NOTHING if users else Permissions())
        return Rights(user, permissions, by_password)

    async def admit(self, connect: Connect, certified_name: str | None, address: str) -> Rights:
        users = self._config.users
        if certified_name:
            if users and certified_name not in users and ANY_CERTIFICATE not in users:
                raise ProtocolError(Reason.NOT_AUTHORIZED, f"certificate {certified_name!r} is not in mqtt.users")
            return self.rights(certified_name)
        if connect.username and users:
            if not await self._has_password(connect.username, connect.password or b"", address):
                raise ProtocolError(
                    Reason.BAD_USER_NAME_OR_PASSWORD, f"wrong user or password: {connect.username[:100]!r}"
                )
            # A reload may have removed the user while its password was checked.
            return self.renewed(Rights(connect.username, _NOTHING, by_password=True))
        if not self._config.admits_anonymous:
            raise ProtocolError(Reason.NOT_AUTHORIZED, "it gave no credentials")
        return self.rights("")

    def close(self) -> None:
        self._hasher.close()

    async def _has_password(self, name: str, password: bytes, address: str) -> bool:
        user = self._config.users.get(name) if name != ANY_CERTIFICATE else None
        # An unknown user takes as long to refuse as a known one.
        stored = user.password_hash.get_secret_value() if user and user.password_hash else self._decoy
        # With the hash in it, a password that a reload has changed is no longer known.
        digest = hmac.digest(self._key, stored.encode() + password, "sha256")

        def is_known() -> bool:
            return hmac.compare_digest(self._verified.get(name, b""), digest)

        def verify() -> bool:
            if not is_known() and verify_password(password, stored):
                self._verified[name] = digest
            return is_known()

        return is_known() or await self._hasher.check(verify, address)
