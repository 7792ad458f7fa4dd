"""The manifests against a real kube-apiserver. It has no nodes, so no pod runs."""

import asyncio
import json
import shutil
import subprocess

import pytest
import trustme

from tests.harness.processes import ROOT, free_port, program
from tests.harness.waiting import PATIENCE, until
from tests.manual.guide import Guide


@pytest.fixture
def guide(processes):
    guide = Guide("docs/guides/kubernetes.md", processes)
    shutil.copytree(ROOT / "deploy", guide.folder / "deploy")
    return guide


@pytest.fixture
async def kubectl(processes, tmp_path, guide):
    etcd, peer, port = (f"http://127.0.0.1:{free_port()}", free_port(), free_port())
    authority = trustme.CA(key_type=trustme.KeyType.RSA)
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.private_key_pem.write_to_path(signing_key := tmp_path / "signing.pem")
    leaf = authority.issue_cert("127.0.0.1")
    leaf.private_key_and_cert_chain_pem.write_to_path(cert := tmp_path / "cert.pem")
    (tokens := tmp_path / "tokens.csv").write_text("token,admin,admin,system:masters\n")
    processes.start(
        program("etcd"),
        f"--data-dir={tmp_path / 'etcd'}",
        f"--listen-client-urls={etcd}",
        f"--advertise-client-urls={etcd}",
        f"--listen-peer-urls=http://127.0.0.1:{peer}",
    )
    server = processes.start(
        program("kube-apiserver"),
        f"--etcd-servers={etcd}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={port}",
        f"--tls-cert-file={cert}",
        f"--tls-private-key-file={cert}",
        f"--token-auth-file={tokens}",
        f"--service-account-key-file={signing_key}",
        f"--service-account-signing-key-file={signing_key}",
        "--service-account-issuer=https://127.0.0.1",
        "--service-cluster-ip-range=10.0.0.0/24",
    )
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(ca)}
    kubeconfig = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": "token"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
    env = guide.env = guide.env | {"KUBECONFIG": str(tmp_path / "kubeconfig")}

    def run(*words, input=None):
        options = {"capture_output": True, "text": True, "timeout": PATIENCE, "input": input}
        return asyncio.to_thread(subprocess.run, [program("kubectl"), *words], env=env, **options)

    async def is_up():
        assert server.poll() is None, server.output
        return (await run("get", "namespace", "default")).returncode == 0

    await server.says("Serving securely")
    await until(is_up)
    return run


async def test_the_manifests_apply_and_their_pods_are_admitted(kubectl, guide):
    assert "configmap/tokenplane created" in await guide.run("kubectl apply")
    for needs_a_node_or_docker in ("docker compose", "docker push", "kubectl exec"):
        guide.skip(needs_a_node_or_docker)
    guide.assert_complete()
    assert "key_sha256" in (await kubectl("get", "configmap/tokenplane", "-o", "yaml")).stdout
    strictly = "--validate=strict", "--warnings-as-errors"
    applied = await kubectl("apply", "-k", ROOT / "deploy" / "kubernetes", *strictly)
    assert applied.returncode == 0, applied.stderr
    await kubectl("create", "serviceaccount", "default")

    async def listed(kinds):
        return json.loads((await kubectl("get", kinds, "-o", "json")).stdout)["items"]

    workloads = [each["spec"] for each in await listed("deployments,statefulsets")]
    budgets = [each["spec"]["selector"] for each in await listed("poddisruptionbudgets")]
    assert len(workloads) == 4
    assert all(each["selector"] in budgets for each in workloads if each["replicas"] > 1)
    for workload in workloads:
        pod = workload["template"] | {"apiVersion": "v1", "kind": "Pod"}
        pod["metadata"]["generateName"] = "pod-"
        for claim in workload.get("volumeClaimTemplates", ()):
            pod["spec"].setdefault("volumes", []).append(
                {"name": claim["metadata"]["name"], "emptyDir": {}}
            )
        made = await kubectl("create", "-f", "-", *strictly, input=json.dumps(pod))
        assert made.returncode == 0, made.stderr

    pod["spec"]["containers"][0]["volumeMounts"][0]["name"] = "absent"
    assert "absent" in (await kubectl("create", "-f", "-", input=json.dumps(pod))).stderr
