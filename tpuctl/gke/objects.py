"""The Kubernetes objects around the pod."""

from tpuctl.gke import pod
from tpuctl.gke.pod import APP, SERVES, Json
from tpuctl.gke.workload import Workload

LONGEST_WINDOW = 3600  # that an autoscaler can wait before it scales down


def objects(workload: Workload) -> list[Json]:
    servers = {APP: workload.name, SERVES: "server"}
    port = {"name": "http", "port": workload.server.port, "targetPort": "http"}
    pods = _slices(workload) if workload.is_a_slice else _deployment(workload)
    found = [
        _object("v1", "ServiceAccount", workload),
        pods,
        _object("v1", "Service", workload, type="ClusterIP", selector=servers, ports=[port]),
        _object(
            "policy/v1",
            "PodDisruptionBudget",
            workload,
            maxUnavailable=1,
            selector={"matchLabels": {APP: workload.name}},
        ),
    ]
    fewest, most = workload.replicas
    if fewest == most:
        pods["spec"] = {"replicas": most, **pods["spec"]}
        return found
    # With an autoscaler there is no `replicas`, which each `kubectl apply` would put back.
    scraped = [{"port": "http", "path": "/metrics", "interval": "15s"}]
    monitoring = _object(
        "monitoring.googleapis.com/v1",
        "PodMonitoring",
        workload,
        selector={"matchLabels": servers},
        endpoints=scraped,
    )
    return [*found, monitoring, _autoscaler(workload, pods)]


def _object(api: str, kind: str, workload: Workload, /, **spec: object) -> Json:
    metadata = {"name": workload.name, "labels": {APP: workload.name}}
    return {"apiVersion": api, "kind": kind, "metadata": metadata, **({"spec": spec} if spec else {})}


def _deployment(workload: Workload) -> Json:
    limits = workload.recipe.limits
    return _object(
        "apps/v1",
        "Deployment",
        workload,
        selector={"matchLabels": {APP: workload.name}},
        strategy={
            "type": "RollingUpdate",
            "rollingUpdate": {"maxUnavailable": 0, "maxSurge": workload.surge},
        },
        progressDeadlineSeconds=limits.queue + limits.ready,
        template=pod.template(workload),
    )


def _slices(workload: Workload) -> Json:
    rolling = {"maxUnavailable": 0, "maxSurge": workload.surge}
    found = _object(
        "leaderworkerset.x-k8s.io/v1",
        "LeaderWorkerSet",
        workload,
        rolloutStrategy={"type": "RollingUpdate", "rollingUpdateConfiguration": rolling},
        leaderWorkerTemplate={
            "size": workload.nodes.hosts,
            "restartPolicy": "RecreateGroupOnPodRestart",
            "leaderTemplate": pod.template(workload),
            "workerTemplate": pod.template(workload, serves=False),
        },
    )
    # It makes a headless Service of its own name. A slice is a node pool, for one group alone.
    one_pool = {"leaderworkerset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"}
    found["metadata"] |= {"name": f"{workload.name}-slice", "annotations": one_pool}
    return found


def _autoscaler(workload: Workload, pods: Json) -> Json:
    """Follow the running requests, and the waiting ones too, since a full server runs no more."""
    service = workload.recipe.service
    assert service
    fewest, most = workload.replicas
    aims = {"running": service.concurrency, "waiting": max(service.concurrency // 4, 1)}
    return _object(
        "autoscaling/v2",
        "HorizontalPodAutoscaler",
        workload,
        scaleTargetRef={
            "apiVersion": pods["apiVersion"],
            "kind": pods["kind"],
            "name": pods["metadata"]["name"],
        },
        minReplicas=fewest,
        maxReplicas=most,
        metrics=[
            {
                "type": "Pods",
                "pods": {
                    "metric": {"name": f"prometheus.googleapis.com|vllm:num_requests_{state}|gauge"},
                    "target": {"type": "AverageValue", "averageValue": str(aim)},
                },
            }
            for state, aim in aims.items()
        ],
        behavior={"scaleDown": {"stabilizationWindowSeconds": min(service.scale_down_after, LONGEST_WINDOW)}},
    )
