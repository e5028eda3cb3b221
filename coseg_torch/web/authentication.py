"""Access control: a request must carry the secret of the URL that the server printed.

The secret is the first segment of every path. A cookie would also be sent to any other user's server on this host,
since cookies ignore ports.
"""

import html
import re
import secrets
import tempfile
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_FORBIDDEN_MESSAGE = "Open the full address that coseg review printed in the terminal. It changes with every start."


def generate_secret() -> str:
    return secrets.token_hex(24)


class AccessGuard:
    """ASGI middleware around the whole application, so that every route, file and error page needs the secret."""

    def __init__(self, app: ASGIApp, secret: str) -> None:
        self._app, self._secret = app, secret

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in _SECURITY_HEADERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        app = self._app if self._is_authorized(scope) else PlainTextResponse(_FORBIDDEN_MESSAGE, 403)
        await app(scope, receive, send_with_headers)

    def _is_authorized(self, scope: Scope) -> bool:
        """Require the secret, a loopback Host header, and a same-origin request or a top-level navigation."""
        path_prefix, headers = scope["path"].removeprefix("/").partition("/")[0], Headers(scope=scope)
        host, site = headers.get("host", ""), headers.get("sec-fetch-site", "none")
        is_navigation = scope.get("method") == "GET" and headers.get("sec-fetch-dest") == "document"
        return bool(
            secrets.compare_digest(path_prefix.encode(errors="replace"), self._secret.encode())
            and re.fullmatch(r"(127\.0\.0\.1|localhost)(:[0-9]+)?", host)  # any port, as a tunnel may change it
            and headers.get("origin", f"http://{host}") == f"http://{host}"
            and (site in ("none", "same-origin") or is_navigation)
        )


@contextmanager
def open_in_browser(url: str) -> Iterator[None]:
    """Open `url` through a file that only this user can read: anyone can read a browser's command line."""
    with tempfile.TemporaryDirectory(prefix="coseg-") as directory:
        page, target = Path(directory, "open.html"), html.escape(url)
        page.touch(0o600)
        page.write_text(f'<meta http-equiv="refresh" content="0;url={target}"><a href="{target}">coseg review</a>')
        threading.Thread(target=webbrowser.open, args=(page.as_uri(),), daemon=True).start()  # text browsers block
        yield
