import aiohttp
import botocore.exceptions as boto
import dask.array as da
import pytest
import tenacity
import zarr
from helpers import assert_close, table
from s3fs.errors import translate_boto_error

import delm
from delm.data import retrying

X, _, Y = table(300)


def from_s3(code, status):
    response = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return translate_boto_error(boto.ClientError(response, "GetObject"))


TRANSIENT = [
    ConnectionResetError(),
    boto.EndpointConnectionError(endpoint_url="store"),
    boto.ReadTimeoutError(endpoint_url="store"),
    boto.ResponseStreamingError(error="cut"),
    aiohttp.ServerDisconnectedError(),
    aiohttp.ClientPayloadError(),
    aiohttp.ClientResponseError(None, (), status=503),
    from_s3("SlowDown", 503),
    from_s3("InternalError", 500),
]
LASTING = [
    boto.NoCredentialsError(),
    boto.SSLError(endpoint_url="store", error="certificate"),
    aiohttp.ClientResponseError(None, (), status=403),
    from_s3("AccessDenied", 403),
    from_s3("NoSuchKey", 404),
    ValueError("checksum"),
]


class Flaky(zarr.storage.WrapperStore):
    async def get(self, key, prototype, byte_range=None):
        if key == "c/1/0" and self.outages:
            raise self.outages.pop()
        return await super().get(key, prototype, byte_range)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(retrying._RETRYING, "wait", tenacity.wait_none())


def test_only_passing_troubles_are_tried_again():
    assert all(map(retrying.is_transient, TRANSIENT))
    assert not any(map(retrying.is_transient, LASTING))


@pytest.mark.parametrize("wrap", [lambda array: array, lambda array: da.from_zarr(array) * 1])
def test_a_fit_outlasts_an_outage_but_not_one_without_end(wrap):
    outages = Flaky.outages = []
    store = zarr.create_array({}, data=X, chunks=(100, 6)).store.with_read_only(True)
    rows, model = (
        wrap(zarr.open_array(Flaky(store), mode="r")),
        delm.ELMRegressor(9, random_state=0),
    )
    expected = model.fit(X, Y).output_weights_
    outages += TRANSIENT[:6]
    assert_close(model.fit(rows, Y).output_weights_, expected, 1e-9)
    assert not outages
    outages += [TRANSIENT[1]] * 100
    with pytest.raises(OSError, match=r"9 attempts failed.*Could not connect"):
        model.fit(rows, Y)
    assert len(outages) == 91
