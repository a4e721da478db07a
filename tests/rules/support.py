import http.client
import json
from contextlib import closing


def call(gateway, method, path, body=None):
    headers = {"Authorization": f"Bearer {(gateway.data_dir / 'token').read_text()}"}
    with closing(http.client.HTTPConnection("127.0.0.1", gateway.http_port, timeout=60)) as connection:
        connection.request(method, path, None if body is None else json.dumps(body), headers)
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def done(gateway, method, path, body=None):
    status, answer = call(gateway, method, path, body)
    assert status == 200, answer
    return answer


def get(gateway, path):
    return done(gateway, "GET", path)


def refusal(gateway, method, path, body=None):
    status, answer = call(gateway, method, path, body)
    assert status in (400, 422), answer
    return answer["error"]
