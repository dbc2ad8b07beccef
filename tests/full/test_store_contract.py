"""The `Store` contract over S3, Azure and GCS servers, and what only they can get wrong."""

import tracemalloc

import pytest

from rolloutd.errors import StoreError
from rolloutd.output.stores.upload import PART_SIZE
from tests.output.test_contract import SIZES, Place, ignore, stage
from tests.output.test_contract import TestStoreContract as TestStoreContract
from tests.support.daemons import wait_for
from tests.support.stores import BUCKET, WRONG_SECRET


@pytest.fixture
def place(server, root, proxy):
    return Place(root, server.options(proxy.port), server.fs)


@pytest.fixture
def url(root):
    return f"{root}/stream/a.parquet"


def calls(store, url, staged):
    return [lambda: store.list(url), lambda: store.open(url), lambda: store.put(str(staged), url, ignore)]


def unfinished(server, url):
    key = server.fs.split_path(url)[1]
    uploads = server.fs.call_s3("list_multipart_uploads", Bucket=BUCKET).get("Uploads", [])
    return [upload for upload in uploads if upload["Key"] == key]


def test_a_missing_bucket_is_an_error_and_is_not_created(server, tmp_path):
    root = f"{server.protocol}://absent/output"
    store = Place(root, server.options(), server.fs).store()
    for call in calls(store, f"{root}/stream/a.parquet", stage(tmp_path, 10)):
        with pytest.raises(StoreError, match=r"absent.*(does not exist|Not found)"):
            call()
    assert not server.fs.exists("absent")


def test_a_bucket_alone_is_an_output_path(server, root, tmp_path):
    store = Place(root.rpartition("/")[0], server.options(), server.fs).store()
    store.put(str(stage(tmp_path, 10)), f"{root}/a.parquet", ignore)
    assert store.list(root).files == ["a.parquet"]


@pytest.mark.parametrize("kind", ["s3"])
def test_a_listing_goes_past_its_first_page(server, place, root):
    names = [f"{number:04d}.parquet" for number in range(1001)]
    server.fs.pipe({f"{root}/{name}": b"" for name in names}, batch_size=8)
    assert place.store().list(root).files == names


@pytest.mark.parametrize("kind", ["s3", "azure"])
def test_wrong_credentials_are_an_error_that_does_not_show_them(server, root, url, tmp_path):
    store = Place(root, server.options(secret=WRONG_SECRET), server.fs).store()
    for call in calls(store, url, stage(tmp_path, 10)):
        with pytest.raises(StoreError, match=r"(?i)signature|forbidden|authenticate") as caught:
            call()
        assert WRONG_SECRET not in str(caught.value)
        assert "\n" not in str(caught.value)


@pytest.mark.parametrize("fault", ["outage", "refusal"])
def test_a_failing_store_is_never_taken_for_an_empty_one(place, proxy, url, tmp_path, fault):
    proxy.fault = fault
    for call in calls(place.store(), url, stage(tmp_path, 10)):
        with pytest.raises(StoreError):
            call()


@SIZES
@pytest.mark.parametrize("kind", ["s3", "azure"])
def test_an_object_that_appears_during_an_upload_survives(place, server, proxy, url, tmp_path, size, kind):
    proxy.once(r"if-none-match: \*", lambda head: place.write(url, b"theirs"))
    with pytest.raises(FileExistsError):
        place.store().put(str(stage(tmp_path, size)), url, ignore)
    assert place.fs.cat_file(url) == b"theirs"
    assert kind != "s3" or not unfinished(server, url)


@pytest.mark.parametrize("kind", ["gcs"])
def test_an_upload_to_gcs_asks_that_the_object_be_new(place, server, proxy, url, tmp_path):
    """The emulator ignores the condition, so the proxy gives the answer that the service documents."""
    proxy.once(server.last_request, lambda head: b"HTTP/1.1 412 Precondition Failed\r\nContent-Length: 0\r\n\r\n")
    with pytest.raises(FileExistsError):
        place.store().put(str(stage(tmp_path, 10)), url, ignore)
    assert "ifGenerationMatch=0" in next(head for head in proxy.requests if head.startswith("POST"))


@pytest.mark.parametrize("kind", ["gcs"])
@pytest.mark.parametrize(("pays", "project"), [(True, "tester"), ("other", "other")])
def test_gcs_is_told_who_pays(place, proxy, root, pays, project):
    place._replace(options=place.options | {"requester_pays": pays}).store().list(root)
    assert f"userProject={project}" in proxy.requests[0]


@pytest.mark.parametrize("kind", ["s3"])
def test_a_server_with_no_conditional_writes_is_used_with_a_warning(place, proxy, url, tmp_path, caplog):
    body = b"<Error><Code>NotImplemented</Code><Message>No such header here</Message></Error>"
    head = b"HTTP/1.1 501 Not Implemented\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % len(body)
    proxy.once("if-none-match", lambda _: head + body)
    staged = stage(tmp_path, 10)
    place.store().put(str(staged), url, ignore)
    assert place.fs.cat_file(url) == staged.read_bytes()
    assert "no conditional writes" in caplog.text


@SIZES
def test_bytes_that_are_damaged_on_the_way_never_become_visible(place, server, proxy, url, tmp_path, size):
    # A retry within the driver is damaged too.
    for _ in range(8):
        proxy.once(server.data_request, lambda head: "flipped bit")
    with pytest.raises(StoreError, match=r"(?i)md5|digest"):
        place.store().put(str(stage(tmp_path, size)), url, ignore)
    assert not place.fs.exists(url)


def test_a_hung_upload_is_cancelled_and_leaves_nothing(place, server, proxy, url, tmp_path, kind):
    store, staged = place.store(timeout=3), stage(tmp_path, PART_SIZE + 1000)
    proxy.once(server.data_request, lambda head: None)
    has_hung = proxy.once(server.data_request, lambda head: "hang")
    with pytest.raises(StoreError, match="made no progress for 3 s"):
        store.put(str(staged), url, ignore)
    assert has_hung.is_set()
    wait_for(lambda: not proxy.hung, "the hung request's connection to be closed")
    if kind != "azure":
        wait_for(lambda: any(head.startswith("DELETE") for head in proxy.requests), "the upload to be aborted")
    if kind == "s3":
        wait_for(lambda: not unfinished(server, url), "the parts to go")
    assert not place.fs.exists(url)

    place.store().put(str(staged), url, ignore)
    assert place.fs.cat_file(url) == staged.read_bytes()


@pytest.mark.parametrize("kind", ["s3"])
def test_parts_that_a_killed_daemon_left_go_with_the_next_upload(place, server, url, tmp_path):
    server.fs.call_s3("create_multipart_upload", Bucket=BUCKET, Key=server.fs.split_path(url)[1])
    assert unfinished(server, url)
    place.store().put(str(stage(tmp_path, PART_SIZE + 1)), url, ignore)
    assert not unfinished(server, url)


def test_memory_does_not_grow_with_the_file(server, root, url, tmp_path):
    store, staged = Place(root, server.options(), server.fs).store(), stage(tmp_path, 8 * PART_SIZE)
    store.list(root)
    tracemalloc.start()
    try:
        store.put(str(staged), url, ignore)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * PART_SIZE
    assert server.fs.size(url) == 8 * PART_SIZE
