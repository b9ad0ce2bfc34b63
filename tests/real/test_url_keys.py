"""An API key reaches only the server that it was meant for."""

import http.server
import json
import threading

import pytest

KEY = "the-key-of-one-server"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        key = self.headers.get("Authorization", "").removeprefix("Bearer ")
        self.server.keys.add(key)
        self.server.methods.add(self.command)
        if self.server.redirect and self.command in self.server.redirected_methods:
            self.send_response(307)
            self.send_header("Location", self.server.redirect + self.path)
        elif self.server.required_key in (None, key) or self.path in self.server.open_paths:
            self.send_response(200)
        else:
            self.send_response(401)
        self.end_headers()
        models = [{"id": "model", "owned_by": self.server.owner}]
        self.wfile.write(json.dumps({"data": models, "choices": [{"text": "Hi"}]}).encode())

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


class Recorder(http.server.ThreadingHTTPServer):
    """An OpenAI-compatible server that notes the keys it is sent; a request without one counts as ''."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.owner = "vllm"
        self.keys = set()
        self.methods = set()
        self.required_key = None
        self.open_paths = ()
        self.redirect = None
        self.redirected_methods = ()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()


@pytest.fixture
def servers(box):
    box.env["SERVEDECK_API_KEY"] = KEY
    with Recorder() as first, Recorder() as second:
        yield first, second
        first.shutdown()
        second.shutdown()


def test_a_configured_node_gets_only_the_key_that_it_names(box, servers):
    first, second = servers
    box.configure(nodes={"open": {"url": first.url}, "keyed": {"url": second.url, "api_key_env": "OWN_KEY"}})
    box.run("status", env={"OWN_KEY": "its-own-key"})
    assert (first.keys, second.keys) == ({""}, {"its-own-key"})


def test_a_url_in_a_group_gets_no_key_and_the_typed_one_does(box, servers):
    first, second = servers
    box.configure(groups={"others": [first.url]})
    box.run("status", "others", second.url)
    assert (first.keys, second.keys) == ({""}, {KEY})


@pytest.mark.parametrize("open_paths", [(), ("/v1/models",)], ids=["all guarded", "models listed freely"])
@pytest.mark.parametrize("named", [{}, {"api_key_env": "UNSET_KEY"}], ids=["no variable", "unset variable"])
def test_the_advice_for_a_configured_node_names_api_key_env(box, servers, open_paths, named):
    first = servers[0]
    first.required_key = "another-key"
    first.open_paths = open_paths
    box.configure(nodes={"hosted": {"url": first.url, **named}})
    errors = box.run("status", status=3).stderr
    assert "api_key_env" in errors
    assert "SERVEDECK_API_KEY" not in errors


def test_a_server_of_an_unknown_kind_is_not_asked_for_a_token_and_says_so(box, servers):
    first = servers[0]
    first.owner = "library"
    (server,) = box.servers(first.url)
    assert (server["state"], first.methods) == ("ready", {"GET"})
    assert "not asked for a token" in server["note"]


def test_a_key_written_in_place_of_its_variable_is_not_shown(box, servers):
    box.configure(nodes={"hosted": {"url": servers[0].url, "api_key_env": KEY}})
    errors = box.run("status", status=2).stderr
    assert "name of a variable" in errors
    assert KEY not in errors


def test_one_key_is_not_sent_to_several_typed_servers(box, servers):
    first, second = servers
    assert "api_key_env" in box.run("status", first.url, second.url, status=2).stderr
    assert first.keys == second.keys == set()
    box.run("status", first.url, second.url, env={"SERVEDECK_API_KEY": ""})
    box.run("status", f"{first.url}/a", f"{first.url}/b")
    assert (first.keys, second.keys) == ({"", KEY}, {""})


def test_a_url_where_a_shell_is_needed_is_refused_before_any_request(box, servers):
    first, second = servers
    box.profile(nodes=[first.url])
    assert "is a URL" in box.run("diff", first.url, second.url, status=4).stderr
    assert "is a URL" in box.run("check", "llm", status=4).stderr
    assert first.keys == second.keys == set()


def test_a_url_typed_in_the_compare_dialog_gets_no_key(box, servers, tmux):
    first, second = servers
    box.profile()
    box.up()
    tmux.open("local", first.url)
    tmux.see("READY")
    tmux.press("D")
    tmux.see("a log file or a run")
    tmux.press("Enter")
    tmux.see("A log file on this machine")
    tmux.type(second.url)
    tmux.see(str(second.server_port))
    tmux.press("Enter")
    tmux.see("is a URL|with a run record")
    assert second.keys == set()


@pytest.mark.parametrize("methods", [("GET", "POST"), ("POST",)])
def test_a_redirect_is_not_followed(box, servers, methods):
    first, second = servers
    first.redirect = second.url
    first.redirected_methods = methods
    assert "307" in box.run("status", first.url, status=3).stderr
    assert second.keys == set()
