"""Directory buckets and encryption in S3. No local server has their rules, so the proxy adds AWS's."""

import base64
import re
import struct
import zlib
from urllib.parse import parse_qs, urlsplit

import fsspec
import pytest

from rolloutd.errors import StoreError
from rolloutd.output.stores.upload import PART_SIZE
from tests.output.test_contract import SIZES, Place, ignore, stage
from tests.support.proxy import answer
from tests.support.stores import SECRET

DIRECTORY_BUCKET = "rollouts--usw2-az1--x-s3"
SESSION = f"""<CreateSessionResult><Credentials><SessionToken>session</SessionToken><AccessKeyId>tester</AccessKeyId>
<SecretAccessKey>{SECRET}</SecretAccessKey><Expiration>2999-01-01T00:00:00Z</Expiration></Credentials></CreateSessionResult>"""


def error(status, code):
    return answer(status, f"<Error><Code>{code}</Code><Message>Not in a directory bucket</Message></Error>")


def query_of(head):
    return {name: values[0] for name, values in parse_qs(urlsplit(head.split()[1]).query, True).items()}


def directory_bucket_rules(head):
    query = query_of(head)
    if "session" in query:
        return answer(200, SESSION)
    if re.search("(?im)^content-md5:", head) or "upload-id-marker" in query:
        return error(501, "NotImplemented")
    if query.get("prefix", "")[-1:] not in ("", "/") or query.get("delimiter", "/") != "/":
        return error(400, "InvalidRequest")
    return None


@pytest.fixture
def kind():
    return "s3"


@pytest.fixture
def directory(server, root, proxy):
    """A folder in a directory bucket. The other view of it needs no session."""
    config = {"s3": {"disable_s3_express_session_auth": True}}
    fs = fsspec.filesystem("s3", **server.options(), config_kwargs=config, use_listings_cache=False)
    if not fs.exists(DIRECTORY_BUCKET):
        fs.call_s3("create_bucket", Bucket=DIRECTORY_BUCKET)
    proxy.fault = directory_bucket_rules
    return Place(f"s3://{DIRECTORY_BUCKET}/{root.rpartition('/')[2]}", server.options(proxy.port), fs)


@SIZES
def test_a_directory_bucket_takes_a_file_only_if_its_name_is_free(directory, proxy, tmp_path, size, caplog):
    store, staged, url = directory.store(), stage(tmp_path, size), f"{directory.root}/a.parquet"
    store.put(str(staged), url, ignore)
    assert directory.fs.cat_file(url) == staged.read_bytes()
    assert store.list(directory.root).files == ["a.parquet"]
    assert any("if-none-match: *" in head.lower() for head in proxy.requests)
    assert not caplog.text


@SIZES
def test_a_directory_bucket_is_given_the_crc_of_every_part(directory, proxy, tmp_path, size):
    """SeaweedFS does not hold the bytes against these checksums, so the test does."""
    staged = stage(tmp_path, size)
    directory.store().put(str(staged), f"{directory.root}/a.parquet", ignore)

    parts = [staged.read_bytes()[start : start + PART_SIZE] for start in range(0, size, PART_SIZE)]
    expected = [base64.b64encode(struct.pack(">I", zlib.crc32(part))).decode() for part in parts]
    puts = {int(query_of(head).get("partNumber", 1)): head for head in proxy.requests if head.startswith("PUT")}
    assert [re.search(r"(?i)x-amz-checksum-crc32: (\S+)", puts[number])[1] for number in sorted(puts)] == expected
    if len(parts) > 1:
        begin = next(head for head in proxy.requests if head.startswith("POST"))
        assert "x-amz-checksum-algorithm: crc32" in begin.lower()
        assert re.findall("<ChecksumCRC32>(.*?)<", proxy.last_post.decode()) == expected


def test_a_directory_bucket_is_cleared_of_our_unfinished_uploads_and_no_others(directory, proxy, tmp_path):
    folder = directory.fs.split_path(directory.root)[1]

    def page(name, more=""):
        key = f"{folder}/{name}"
        upload_id = directory.fs.call_s3("create_multipart_upload", Bucket=DIRECTORY_BUCKET, Key=key)["UploadId"]
        return answer(200, f"<R>{more}<Upload><Key>{key}</Key><UploadId>{upload_id}</UploadId></Upload></R>")

    # The listing is out of order and has two pages, with a marker for the key alone.
    first = page("theirs.parquet", "<IsTruncated>true</IsTruncated><NextKeyMarker>next</NextKeyMarker>")
    second = page("a.parquet")
    proxy.once(r"^GET \S+\?uploads", lambda head: directory_bucket_rules(head) or first)
    proxy.once("key-marker=next", lambda head: directory_bucket_rules(head) or second)

    directory.store().put(str(stage(tmp_path, PART_SIZE + 1)), f"{directory.root}/a.parquet", ignore)

    left = directory.fs.call_s3("list_multipart_uploads", Bucket=DIRECTORY_BUCKET, Prefix=f"{folder}/")["Uploads"]
    assert [upload["Key"] for upload in left] == [f"{folder}/theirs.parquet"]


@pytest.mark.parametrize(("size", "first"), [(10, "^PUT"), (PART_SIZE + 1, "^POST")], ids=["small", "in parts"])
def test_a_kms_key_and_the_payer_go_with_the_requests_that_take_them(server, proxy, root, tmp_path, size, first):
    encryption = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": "lab"}
    options = server.options(proxy.port) | {"s3_additional_kwargs": encryption, "requester_pays": True}
    proxy.once(first, lambda head: "refusal")
    with pytest.raises(StoreError, match="AccessDenied"):
        Place(root, options, server.fs).store().put(str(stage(tmp_path, size)), f"{root}/a.parquet", ignore)
    heads = [head.lower() for head in proxy.requests]
    assert ["aws-kms-key-id: lab" in head for head in heads] == [False, False, True]
    assert all("x-amz-request-payer: requester" in head for head in heads)
