"""The few calls that we make to the Kubernetes API, each with a time limit."""

import json
import os
import ssl
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from prefect_hpcdask.backends.logs import without_frames
from prefect_hpcdask.errors import ClusterError

Object = dict[str, Any]

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_REQUEST_TIMEOUT = 20.0
_WATCH_SECONDS = 30


@dataclass(frozen=True)
class Kind:
    plural: str
    group: str = ""

    def path(self, namespace: str | None) -> str:
        root = f"/apis/{self.group}/v1" if self.group else "/api/v1"
        scope = f"/namespaces/{namespace}" if namespace else ""
        return f"{root}{scope}/{self.plural}"


CLUSTERS = Kind("daskclusters", "kubernetes.dask.org")
WORKER_GROUPS = Kind("daskworkergroups", "kubernetes.dask.org")
DEPLOYMENTS = Kind("deployments", "apps")
PODS = Kind("pods")
SERVICES = Kind("services")
SECRETS = Kind("secrets")
EVENTS = Kind("events")


class NotSetUp(ClusterError):
    """This machine has no means to speak to any Kubernetes."""


class ApiError(Exception):
    """The message is Kubernetes' own. `status` is None when the API did not answer."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def transient(self) -> bool:
        return self.status is None or self.status == 429 or self.status >= 500


class Api:
    """One namespace of one cluster, found as kubectl finds it. Safe to share between threads."""

    def __init__(self, namespace: str | None = None, context: str | None = None) -> None:
        self._credentials, default_namespace = _load_credentials(context)
        self.namespace: str = namespace or default_namespace
        self.context = context
        self.server: str = self._credentials.host
        try:
            self._tls = _tls_context(self._credentials)
        except OSError as error:
            raise ClusterError(f"Cannot load the kubeconfig's certificates: {error}") from error
        self._http = httpx.Client(**self.client_options())

    def client_options(self) -> dict[str, Any]:
        return {
            "base_url": self.server,
            "verify": self._tls,
            "proxy": self._credentials.proxy or None,
            "timeout": _REQUEST_TIMEOUT,
        }

    def request_options(self) -> dict[str, Any]:
        """Ask before each request: a token that has expired is renewed here."""
        schemes = self._credentials.auth_settings().values()
        name = getattr(self._credentials, "tls_server_name", None)
        return {
            "headers": {scheme["key"]: scheme["value"].strip() for scheme in schemes},
            "extensions": {"sni_hostname": name} if name else {},
        }

    def create(self, kind: Kind, manifest: Mapping[str, Any]) -> Object:
        # Without Strict, a misspelt field is dropped in silence.
        strict = {"fieldValidation": "Strict"}
        return self._json("POST", kind.path(self.namespace), params=strict, json=manifest)

    def listing(self, kind: Kind, selector: str, namespace: str | None) -> Object:
        return self._json("GET", kind.path(namespace), params={"labelSelector": selector})

    def find(self, kind: Kind, selector: str) -> list[Object]:
        return list(self.listing(kind, selector, self.namespace)["items"])

    def delete(self, kind: Kind, selector: str, grace: int | None = None) -> None:
        options = {} if grace is None else {"gracePeriodSeconds": grace}
        path = kind.path(self.namespace)
        self._send("DELETE", path, params={"labelSelector": selector}, json=options)

    def remove_finalizer(self, kind: Kind, resource: Object, finalizer: str) -> None:
        path = f"/metadata/finalizers/{resource['metadata']['finalizers'].index(finalizer)}"
        self._send(
            "PATCH",
            f"{kind.path(self.namespace)}/{resource['metadata']['name']}",
            content_type="application/json-patch+json",
            json=[{"op": "test", "path": path, "value": finalizer}, {"op": "remove", "path": path}],
        )

    def log(self, pod: str, container: str, *, previous: bool = False) -> str:
        params = {"container": container, "tailLines": 200, "previous": previous}
        text = self._send("GET", f"{PODS.path(self.namespace)}/{pod}/log", params=params).text
        lines = [line for line in without_frames(text).splitlines() if line.strip()]
        return "\n".join(f"    {line[:300]}" for line in lines[-15:])

    def pod_warnings(self) -> list[Object]:
        params = {"fieldSelector": "type=Warning,involvedObject.kind=Pod"}
        return list(self._json("GET", EVENTS.path(self.namespace), params=params)["items"])

    def allows(self, verb: str, kind: Kind) -> bool:
        resource, _, subresource = kind.plural.partition("/")
        attributes = {
            "namespace": self.namespace,
            "verb": verb,
            "group": kind.group,
            "resource": resource,
            "subresource": subresource,
        }
        path = Kind("selfsubjectaccessreviews", "authorization.k8s.io").path(None)
        review = self._json("POST", path, json={"spec": {"resourceAttributes": attributes}})
        return bool(review["status"]["allowed"])

    def watch(self, kind: Kind, selector: str, version: str) -> Iterator[tuple[str, Object]]:
        """Changes since `version`, for a while. Status 410 means that it is too long ago."""
        params = {
            "labelSelector": selector,
            "resourceVersion": version,
            "watch": "true",
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(_WATCH_SECONDS),
        }
        try:
            with self._http.stream(
                "GET",
                kind.path(self.namespace),
                params=params,
                timeout=_WATCH_SECONDS + _REQUEST_TIMEOUT,
                **self.request_options(),
            ) as response:
                _check(response)
                for event in _json_lines(response):
                    if event["type"] == "ERROR":
                        raise ApiError(event["object"]["message"], event["object"]["code"])
                    yield event["type"], event["object"]
        except httpx.HTTPError as error:
            raise self._silence(error) from error

    def close(self) -> None:
        self._http.close()

    def _json(self, method: str, path: str, **request: Any) -> Object:
        try:
            return dict(self._send(method, path, **request).json())
        except ValueError as error:
            raise ApiError(f"{self.server} did not answer as a Kubernetes API does") from error

    def _send(
        self, method: str, path: str, content_type: str = "application/json", **request: Any
    ) -> httpx.Response:
        options = self.request_options()
        options["headers"]["content-type"] = content_type
        try:
            response = self._http.request(method, path, **options, **request)
        except httpx.HTTPError as error:
            raise self._silence(error) from error
        _check(response)
        return response

    def _silence(self, error: Exception) -> ApiError:
        return ApiError(f"no answer from {self.server} ({error or type(error).__name__})")


def _check(response: httpx.Response) -> None:
    if response.is_success:
        return
    response.read()
    try:
        message = response.json()["message"]
    except (ValueError, LookupError, TypeError):
        message = response.text.strip()[:300] or response.reason_phrase
    raise ApiError(message, response.status_code)


def _json_lines(response: httpx.Response) -> Iterator[Object]:
    # `iter_lines` would also split at the Unicode separators that a pod's text may hold.
    rest = b""
    for chunk in response.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        yield from map(json.loads, lines)


def _load_credentials(context: str | None) -> tuple[Any, str]:
    try:
        import httpx_ws  # noqa: F401
        from kubernetes import client, config
    except ImportError as error:
        raise NotSetUp(
            f"Running on Kubernetes needs an extra that is not installed ({error}). "
            "Install it with: pip install 'prefect-hpcdask[kubernetes]'"
        ) from None
    credentials = client.Configuration()
    paths = os.environ.get("KUBECONFIG") or "~/.kube/config"
    has_file = any(os.path.isfile(os.path.expanduser(path)) for path in paths.split(os.pathsep))
    if not has_file and "KUBERNETES_SERVICE_HOST" not in os.environ:
        raise NotSetUp(
            f"There is no kubeconfig at {paths}, and this is not a pod. "
            "Set KUBECONFIG to the file that kubectl uses."
        )
    try:
        if not has_file:
            config.load_incluster_config(client_configuration=credentials)
            return credentials, _POD_NAMESPACE.read_text().strip()
        config.load_kube_config(paths, context, credentials, persist_config=False)
        contexts, current = config.list_kube_config_contexts(paths)
    except Exception as error:  # the loader passes on whatever YAML or a login plugin raises
        source = paths if has_file else "this pod's service account"
        # A YAML error quotes the file, tokens and all.
        detail = error if isinstance(error, config.ConfigException) else type(error).__name__
        raise ClusterError(f"Cannot load Kubernetes credentials from {source}: {detail}") from None
    chosen = next((each for each in contexts if each["name"] == context), current)
    return credentials, chosen["context"].get("namespace", "default")


def _tls_context(credentials: Any) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=credentials.ssl_ca_cert)
    # The default since Python 3.13, which the certificates of many clusters do not meet.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if not credentials.verify_ssl:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    if credentials.cert_file:
        context.load_cert_chain(credentials.cert_file, credentials.key_file)
    return context
