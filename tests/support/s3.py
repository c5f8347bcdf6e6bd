"""A temporary moto S3 server on loopback."""

import logging
import uuid

import boto3
from moto.server import ThreadedMotoServer

REGION = "us-east-1"
KEY_ID, SECRET = "testing", "not-a-real-secret"


class S3:
    def __enter__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        self._server.start()
        self.endpoint = f"http://127.0.0.1:{self._server.get_host_and_port()[1]}"
        self.client = boto3.client(
            "s3",
            endpoint_url=self.endpoint,
            region_name=REGION,
            aws_access_key_id=KEY_ID,
            aws_secret_access_key=SECRET,
        )
        return self

    def __exit__(self, *_):
        self.client.close()
        self._server.stop()

    @property
    def properties(self):
        """For PyIceberg. Without a region or keys, its client would query AWS."""
        return {
            "s3.endpoint": self.endpoint,
            "s3.region": REGION,
            "s3.access-key-id": KEY_ID,
            "s3.secret-access-key": SECRET,
        }

    def create_warehouse(self):
        """Returns the catalog properties for a warehouse in an empty bucket."""
        bucket = f"lake-{uuid.uuid4().hex}"
        self.client.create_bucket(Bucket=bucket)
        return {"warehouse": f"s3://{bucket}/warehouse", **self.properties}
