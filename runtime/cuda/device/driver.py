"""The driver's calls that CuPy lacks: clusters, cooperative launches, and what a card can hold at once."""

import array
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import cupy
from cuda.bindings import driver

from cgraph.compiler.kernels.target import Device
from cgraph.runtime.caches.cache import Cache
from cgraph.runtime.cuda.device.nvrtc import load_function
from cgraph.runtime.cuda.device.refusals import Refused
from cgraph.runtime.errors import DeviceError

_LARGEST_CLUSTER = 16
_PROBE = 'extern "C" __global__ void probe() {}'
_REFUSALS = ("LAUNCH_TOO_LARGE", "OUT_OF_RESOURCES", "INVALID_CLUSTER_SIZE", "INVALID_VALUE", "NOT_SUPPORTED")
_Attribute = driver.CUfunction_attribute


class Extent(NamedTuple):
    """A launch configuration: `blocks` of `width` threads, in clusters of `cluster` blocks.

    A `cooperative` launch has every block resident at once.
    """

    blocks: int
    width: int
    shared_bytes: int = 0
    cluster: int = 1
    cooperative: bool = False


def describe_device(gpu: int, cache: Cache) -> Device:
    """The limits of a card that kernels are scheduled by."""
    return cache.in_memory("plans", "the device", lambda: _examine(gpu, cache))


def _examine(gpu: int, cache: Cache) -> Device:
    """Ask the driver for a card's limits.

    How many clusters fit depends on which multiprocessors a chip has lost, so even cards of one model differ.
    """
    with cupy.cuda.Device(gpu) as card:
        shared, clusters = card.attributes["MaxSharedMemoryPerBlockOptin"], []
        if int(card.compute_capability) >= 90:
            function = load_function(_PROBE, "probe", gpu, cache)
            allow(function, shared, clusters=True)
            counts = (_clusters_at_once(function, size, shared) for size in range(1, _LARGEST_CLUSTER + 1))
            clusters = list(itertools.takewhile(bool, counts))
        return Device(int(card.compute_capability), card.attributes["MultiProcessorCount"], shared, tuple(clusters))


def allow(function: Any, shared_bytes: int, clusters: bool) -> None:
    """Raise the default limits on a kernel's shared memory and on the size of its clusters."""
    attributes = {_Attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: shared_bytes}
    if clusters:
        attributes[_Attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED] = 1
    for attribute, value in attributes.items():
        check(*driver.cuFuncSetAttribute(function.ptr, attribute, value))


def launch(function: Any, words: Sequence[int], stream: int, extent: Extent) -> None:
    """Launch a kernel. Each parameter starts on one of the 64-bit `words`, and only the last may be longer."""
    values = array.array("q", words)
    slots = array.array("q", range(start := values.buffer_info()[0], start + 8 * len(words), 8))
    parameters = slots.buffer_info()[0]
    if extent.cooperative or extent.cluster > 1:
        check(*driver.cuLaunchKernelEx(_config(extent, stream), function.ptr, parameters, 0))
    else:
        grid, block = (extent.blocks, 1, 1), (extent.width, 1, 1)
        check(*driver.cuLaunchKernel(function.ptr, *grid, *block, extent.shared_bytes, stream, parameters, 0))


def count_nodes(graph: Any) -> int:
    status, _, count = driver.cuGraphGetNodes(graph.graph)
    check(status)
    return int(count)


def _clusters_at_once(function: Any, size: int, shared_bytes: int) -> int:
    if size == 1:
        return int(cupy.cuda.Device().attributes["MultiProcessorCount"])
    status, count = driver.cuOccupancyMaxActiveClusters(function.ptr, _config(Extent(size, 32, shared_bytes, size)))
    return int(count) if status == driver.CUresult.CUDA_SUCCESS else 0  # a size that the card lacks is an error


@functools.lru_cache(1024)  # filling one in takes longer than the launch
def _config(extent: Extent, stream: int = 0) -> Any:
    config, attribute = driver.CUlaunchConfig(), driver.CUlaunchAttribute()
    config.gridDimX, config.gridDimY, config.gridDimZ = extent.blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = extent.width, 1, 1
    config.sharedMemBytes, config.hStream = extent.shared_bytes, driver.CUstream(stream)
    if extent.cooperative:
        attribute.id, attribute.value.cooperative = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 1
    elif extent.cluster > 1:
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        attribute.value.clusterDim.x, attribute.value.clusterDim.y, attribute.value.clusterDim.z = extent.cluster, 1, 1
    if extent.cooperative or extent.cluster > 1:
        config.attrs, config.numAttrs = [attribute], 1
    return config


def check(status: Any) -> None:
    """Raise `Refused` if a status says that this launch does not fit, and a `DeviceError` for any other failure."""
    if status != driver.CUresult.CUDA_SUCCESS:
        if status.name.endswith(_REFUSALS):
            raise Refused(f"the driver refuses it: {status.name}", lasting=False)
        raise DeviceError(f"a call to the driver failed: {status.name}")
