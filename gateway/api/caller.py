"""Where a handler finds who is asking."""

from aiohttp import web

from gateway.access.keyring import Grant

CALLER = web.RequestKey("caller", Grant)
