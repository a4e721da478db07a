"""Where a model's object in S3 is fetched from."""

from gateway.config.fetching import FetchKeys
from gateway.s3 import Signer


def object_address(keys: FetchKeys, section: str) -> str:
    bucket, key = keys.bucket_and_key
    return Signer(keys, bucket, section).address("GET", key)
