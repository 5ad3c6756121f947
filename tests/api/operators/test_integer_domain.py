"""Five ways in which operators stay on the codes, each as `explain()` shows it."""

import functools
import itertools

import numpy as np
import pytest

import zeropoint as zp
from tests.arrays import BYTES, assert_near, every_way, i8, kernels, random_codes, reals, u8

Q = zp.Quantization
signed_and_unsigned = pytest.mark.parametrize("dtype", BYTES)


def all_codes(dtype, quant):
    return zp.QArray(np.arange(256, dtype=np.uint8).view(dtype), quant)


class TestEquivalentQuantization:
    SPELLINGS = (Q(1.0), Q(1.0, 0), Q([1.0], [0]), Q([1.0], axis=3), Q(1 + 1e-9), Q(1, None))

    def test_spellings_are_equal_and_hash_alike(self):
        assert len(set(self.SPELLINGS)) == 1
        assert Q([1, 2], axis=0) == Q([1.0, 2.0], [0, 0], 0) != Q([1, 2], axis=1)
        assert len({Q(1.0), Q(1.0, 1), Q(1 + 1e-6)}) == 3

    @signed_and_unsigned
    @pytest.mark.parametrize("kind", ["max", "avg"])
    def test_pooling_requantizes_only_for_another_meaning(self, kind, dtype):
        def chosen(given, wanted):
            pool = functools.partial(getattr(zp, f"{kind}_pool2d"), window=2, quant=wanted)
            return kernels(pool, zp.Spec((1, 4, 4, 3), dtype, given))

        for given, wanted in itertools.pairwise(self.SPELLINGS):
            assert chosen(given, wanted) == [f"{kind}_pool_codes"]
        assert chosen(Q(1.0), Q(2.0)) == chosen(Q(1.0), Q(1.0, 1)) == [f"{kind}_pool_requantize"]

    def test_programs_and_out_take_any_spelling(self):
        traces = []
        program = zp.compile(lambda x: traces.append(x) or zp.relu(x), i8([0, 0]))
        for given, wanted in itertools.pairwise(self.SPELLINGS):
            out = zp.QArray(np.zeros(2, np.int8), wanted)
            program(zp.QArray(np.int8([-1, 1]), given), out=out)
            assert out.codes.tolist() == [0, 1]
        assert len(traces) == 1


class TestFunctionsAreTables:
    NAMES = "hard_swish hard_sigmoid sigmoid tanh swish gelu elu softplus leaky_relu abs negative"
    NAMES += " square sqrt rsqrt exp log requantize"

    @signed_and_unsigned
    @pytest.mark.parametrize("name", NAMES.split())
    def test_each_function_is_one_lookup(self, name, dtype):
        function = functools.partial(getattr(zp, name), quant=Q(0.03, 20))
        (step,) = zp.compile(function, all_codes(dtype, Q(0.05, 100))).explain()
        assert (step.kernel, step.nodes) == ("lookup_table", (name,))
        assert "256" in step.reason

    @signed_and_unsigned
    def test_hard_swish_of_every_code_on_every_target(self, target, dtype):
        x = all_codes(dtype, Q(0.05, 100))
        y = zp.compile(zp.hard_swish, x, target=target.name)(x)
        assert_near(y, reals(x) * np.clip(reals(x) + 3, 0, 6) / 6)

    @signed_and_unsigned
    def test_tables_in_a_row_and_side_by_side_compose(self, dtype):
        def function(x):
            return zp.apply(zp.tanh(x * zp.hard_sigmoid(x)), np.cbrt)

        x = all_codes(dtype, Q(0.05, 100))
        every_way(function, x)
        assert kernels(function, x) == ["lookup_table"]

    def test_all_functions_share_their_machine_code(self, compiled):
        x = all_codes(np.int8, Q(0.0123, 7))
        for name in self.NAMES.split():
            getattr(zp, name)(x, quant=Q(0.0321, 20))
        assert len(compiled) == 1


@signed_and_unsigned
class TestRelu:
    @pytest.mark.parametrize("zero_point", [0, 100, 127])
    def test_it_is_a_max_against_the_zero_point(self, dtype, zero_point):
        x = all_codes(dtype, Q(0.05, zero_point))
        np.testing.assert_array_equal(every_way(zp.relu, x).codes, np.maximum(x.codes, zero_point))
        assert kernels(zp.relu, x) == ["clamp_codes"]
        assert kernels(lambda x: zp.relu(x, quant=Q([0.05], [zero_point])), x) == ["clamp_codes"]

    def test_a_direct_call_has_no_table_either(self, dtype, compiled):
        zp.relu(all_codes(dtype, Q(0.0456, 9)))
        (key,) = compiled
        assert "ClampStage" in key
        assert "Lookup" not in key

    def test_its_bounded_kin_are_clamps(self, dtype):
        x = all_codes(dtype, Q(0.25, 50))
        for function, bounds in ((zp.relu6, (50, 74)), (lambda x: zp.clip(x, -1, 2), (46, 58))):
            np.testing.assert_array_equal(every_way(function, x).codes, np.clip(x.codes, *bounds))
            assert kernels(function, x) == ["clamp_codes"]

    def test_it_stays_a_clamp_when_fused(self, dtype):
        spec = zp.Spec((1, 4, 4, 8), dtype, Q(0.05, 9))
        (step,) = zp.compile(lambda x: zp.relu(zp.avg_pool2d(x, 2)), spec).explain()
        assert step.reason.endswith("then a clamp on the codes")

    def test_only_another_quantization_needs_the_table(self, dtype):
        x, function = all_codes(dtype, Q(0.05, 9)), functools.partial(zp.relu, quant=Q(0.02))
        assert_near(every_way(function, x), np.maximum(reals(x), 0))
        assert kernels(function, x) == ["lookup_table"]


class TestReductions:
    @pytest.mark.parametrize(("dtype", "zero_point"), [("i1", -90), ("i1", 90), ("u1", 200)])
    @pytest.mark.parametrize("axis", [0, 2, (0, 2), (1, 2), None])
    def test_a_sum_corrects_for_its_zero_points(self, rng, dtype, zero_point, axis):
        codes = (rng.integers(-3, 4, (3, 5, 67)) + zero_point).astype(dtype)
        x = zp.QArray(codes, Q(0.1, zero_point))
        y = every_way(lambda x: zp.sum(x, axis, quant=x.quant), x)
        expected = codes.sum(axis, np.int64) - (codes.size // y.size - 1) * zero_point
        np.testing.assert_array_equal(
            y.codes, expected.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        )

    def test_a_product_works_on_real_values(self):
        for x in (i8([-6, -4, -11], 0.5, -10), u8([204, 206, 199], 0.5, 200)):
            assert reals(every_way(lambda x: zp.prod(x, quant=Q(0.25, 100)), x)) == 2 * 3 * -0.5

    def test_only_the_final_value_saturates(self):
        there_and_back = i8([127] * 1000 + [-127] * 1000 + [5])
        assert every_way(lambda x: zp.sum(x, quant=x.quant), there_and_back).codes == 5
        up_and_down = u8([128] * 500 + [2] * 500 + [48], 1 / 16)
        assert every_way(lambda x: zp.prod(x, quant=x.quant), up_and_down).codes == 48

    @pytest.mark.parametrize("make", [i8, u8])
    def test_a_mean_over_several_axes_rounds_once(self, make):
        # Either axis alone leaves three means of 0.4 and two of 1, which would round to 0.
        x = make([[1, 1, 0, 0, 0]] * 3 + [[1] * 5] * 2).reshape(5, 1, 5)
        assert every_way(lambda x: zp.mean(x, (0, 2)), x).codes.tolist() == [1]
        (step,) = zp.compile(lambda x: zp.mean(x, (0, 2)), x).explain()
        assert step.nodes == ("mean",)
        assert "rounded and saturated once" in step.reason


@signed_and_unsigned
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
class TestResize:
    @pytest.mark.parametrize("mode", ["bilinear", "area", "nearest"])
    def test_equal_quantization_cancels(self, rng, dtype, layout, mode):
        resize = functools.partial(zp.resize, size=(5, 11), mode=mode, layout=layout)
        x = random_codes(rng, (2, 7, 7, 7), dtype)
        name = "resize_nearest" if mode == "nearest" else "resize"
        assert kernels(resize, x) == [f"{name}_codes"]
        assert kernels(functools.partial(resize, quant=Q(9.0)), x) == [f"{name}_requantize"]
        elsewhere = zp.QArray(x.codes, Q(1e-20, 77))
        np.testing.assert_array_equal(every_way(resize, x).codes, resize(elsewhere).codes)

    def test_ratios_are_run_time_arguments(self, rng, dtype, layout, compiled):
        for shape, size in (((8, 8), 16), ((26, 5), (22, 4)), ((1, 300), (7, 1)), ((9, 9), 500)):
            axes = (1, *shape, 3) if layout == "NHWC" else (1, 3, *shape)
            zp.resize(random_codes(rng, axes, dtype), size, layout=layout)
        assert len({key for key in compiled if "resize" in key}) == 1
