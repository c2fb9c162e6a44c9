"""Definitions of the Prometheus Operator's two kinds, cut down to the fields that we use."""

_TEXT = {"type": "string"}
_TEXTS = {"type": "object", "additionalProperties": _TEXT}
_DURATION = _TEXT | {"pattern": "^([0-9]+(ms|s|m|h|d))+$"}


def _object(*required, **properties):
    return {"type": "object", "required": required, "properties": properties}


def _list(items):
    return {"type": "array", "minItems": 1, "items": items}


def _definition(kind, spec):
    plural = kind.lower() + "s"
    schema = {"openAPIV3Schema": _object("spec", spec=spec)}
    return {
        "metadata": {"name": f"{plural}.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


_SECRET_KEY = _object("name", "key", name=_TEXT, key=_TEXT)
_ENDPOINT = _object(
    "port",
    port=_TEXT,
    path=_TEXT,
    interval=_DURATION,
    scheme=_TEXT | {"enum": ["http", "https"]},
    authorization=_object(type=_TEXT, credentials=_SECRET_KEY),
    tlsConfig=_object(serverName=_TEXT, ca=_object(secret=_SECRET_KEY, configMap=_SECRET_KEY)),
)
_RULE = _object(
    "expr", alert=_TEXT, expr=_TEXT, labels=_TEXTS, annotations=_TEXTS, **{"for": _DURATION}
)
_POD_MONITOR = _object(
    "selector", selector=_object(matchLabels=_TEXTS), podMetricsEndpoints=_list(_ENDPOINT)
)
_RULES = _object("groups", groups=_list(_object("name", name=_TEXT, rules=_list(_RULE))))

DEFINITIONS = [_definition("PodMonitor", _POD_MONITOR), _definition("PrometheusRule", _RULES)]
