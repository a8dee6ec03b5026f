"""S3 and GCS servers on loopback, with the variables that point the real clients at them, and at nothing else."""

import os
from contextlib import contextmanager

from sandgym.policy.engines.vllm.launch import find_free_port


@contextmanager
def serve_s3(monkeypatch):
    """Yields the URL of an empty bucket."""
    import s3fs
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    variables = {"ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()), "EC2_METADATA_DISABLED": "true"}
    variables |= dict.fromkeys(["ACCESS_KEY_ID", "SECRET_ACCESS_KEY"], "test") | {"DEFAULT_REGION": "us-east-1"}
    variables |= dict.fromkeys(["CONFIG_FILE", "SHARED_CREDENTIALS_FILE"], os.path.abspath("none"))
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    try:
        s3fs.S3FileSystem.clear_instance_cache()
        bucket = f"bucket-{server.get_host_and_port()[1]}"  # moto keeps its buckets for the whole process
        s3fs.S3FileSystem().mkdir(bucket)
        yield f"s3://{bucket}"
    finally:
        server.stop()


@contextmanager
def serve_gcs(monkeypatch):
    """Yields the URL of an empty bucket. gcsfs reads some of these as it is imported, so use it from a new process."""
    from gcp_storage_emulator.server import create_server

    port = find_free_port()
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket")
    server.start()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("FSSPEC_GS_TOKEN", "anon")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # that asks another API, by gRPC
    try:
        yield "gs://bucket"
    finally:
        server.stop()
