import configparser
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        address = urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(address.query).items()}
        if address.path == "/health":
            self.answer("ok")
        elif address.path == "/sum":
            self.answer(query["a"] + query["b"])
        else:
            self.send_error(404)

    def answer(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())


settings = configparser.ConfigParser()
settings.read("settings.ini")
HTTPServer(("127.0.0.1", settings["server"]["port"]), Handler).serve_forever()
