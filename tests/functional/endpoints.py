"""The demo's API endpoints, which a test can watch and take down."""

import threading

import webob.dec
import webob.exc

from nova_uniserver.demo.endpoints import SERVICE_USER, Endpoints


class FaultyEndpoints(Endpoints):
    def __init__(self):
        #: The APIs that answer our services with 503. Without Keystone, all do.
        self.down = set()
        #: The user, service, method and path of each request.
        self.requests = []
        #: While it is clear, every RPC message waits, as in an outage of the broker.
        self.queue_up = threading.Event()
        self.queue_up.set()

    def _issue_token(self, request):
        user = request.json["auth"]["identity"]["password"]["user"]["id"]
        if user == SERVICE_USER and "keystone" in self.down:
            return webob.exc.HTTPServiceUnavailable()
        return super()._issue_token(request)

    def _authenticated(self, service, app):
        def answer(request):
            user = request.headers["X-User-Id"]
            self.requests.append((user, service, request.method, request.path))
            if user == SERVICE_USER and self.down & {service, "keystone"}:
                return webob.exc.HTTPServiceUnavailable()
            return app

        return super()._authenticated(service, webob.dec.wsgify(answer))
