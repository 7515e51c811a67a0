//! The features and limits that we need of a device, and those that make it faster.

use torch_shaders::{MatrixUnits, THREADS};
use wgpu::{Features, Limits};

use super::offer::Offer;
use super::{DeviceOptions, IN_BROWSER};
use crate::error::{Error, Result};
use torch_plan::{ALIGNMENT, MAX_ARG_BYTES};

const TIMESTAMPS: Features =
    Features::TIMESTAMP_QUERY.union(Features::TIMESTAMP_QUERY_INSIDE_PASSES);
const COOPERATIVE_F16: Features = Features::SHADER_F16
    .union(Features::EXPERIMENTAL_COOPERATIVE_MATRIX)
    .union(Features::SUBGROUP)
    .union(Features::SUBGROUP_BARRIER);

/// Those of the features `offered` that we use.
pub(super) fn features(offered: Features, options: &DeviceOptions) -> Features {
    let mut wanted = Features::TIMESTAMP_QUERY;
    if !options.portable && !IN_BROWSER {
        wanted |= TIMESTAMPS
            | COOPERATIVE_F16
            | Features::IMMEDIATES
            | Features::PIPELINE_CACHE
            | Features::SHADER_FLOAT32_ATOMIC
            | Features::SHADER_INT64;
    }
    if !options.timestamps {
        wanted.remove(TIMESTAMPS);
    }
    offered & wanted
}

/// The features to ask of `adapter`. Some drivers offer cooperative matrices and then cannot open a
/// device that has them, so they are left out unless we would use them.
pub(super) fn wanted(adapter: &wgpu::Adapter, options: &DeviceOptions) -> Features {
    let features = features(adapter.features(), options);
    match matrix_units(features, Offer::of(adapter), options) {
        Some(_) => features,
        None => features - Features::EXPERIMENTAL_COOPERATIVE_MATRIX,
    }
}

/// As much of the limits `offered` as we use.
pub(super) fn limits(mut offered: Limits, options: &DeviceOptions) -> Limits {
    if options.portable {
        offered = offered.or_worse_values_from(&Limits::default());
    }
    let binding = &mut offered.max_storage_buffer_binding_size;
    *binding = options.binding_limit.map_or(*binding, |bytes| bytes.min(*binding));
    offered
}

/// Adds `features` to what a descriptor asks for.
pub(super) fn require(descriptor: &mut wgpu::DeviceDescriptor, features: Features) {
    descriptor.required_features |= features;
    if features.contains(Features::EXPERIMENTAL_COOPERATIVE_MATRIX) {
        #[allow(unsafe_code)]
        // SAFETY: wgpu asks us to accept that its experimental features may have bugs. We use only
        // cooperative matrices, in sizes that the adapter lists, and test them against portable twins.
        let accepted = unsafe { wgpu::ExperimentalFeatures::enabled() };
        descriptor.experimental_features = accepted;
    }
}

/// Raises an engine's descriptor to all that we can use of `adapter`, and lowers nothing.
pub(crate) fn raise(descriptor: &mut wgpu::DeviceDescriptor, adapter: &wgpu::Adapter) {
    let options = DeviceOptions::default();
    let (features, offered) = (wanted(adapter, &options), limits(adapter.limits(), &options));
    require(descriptor, features);
    Offer::of(adapter).note(adapter.get_info());
    let asked = &mut descriptor.required_limits;
    macro_rules! raise {
        ($($limit:ident),*) => { $(asked.$limit = asked.$limit.max(offered.$limit);)* };
    }
    raise!(
        max_buffer_size,
        max_storage_buffer_binding_size,
        max_storage_buffers_per_shader_stage,
        max_compute_workgroup_storage_size,
        max_compute_invocations_per_workgroup,
        max_compute_workgroup_size_x,
        max_compute_workgroup_size_y,
        max_compute_workgroup_size_z,
        max_compute_workgroups_per_dimension
    );
    if features.contains(Features::IMMEDIATES) {
        raise!(max_immediate_size);
    }
}

/// The matrix units that products of `f16` can use, on a device with these `features`.
pub(super) fn matrix_units(
    features: Features,
    offer: Offer,
    options: &DeviceOptions,
) -> Option<MatrixUnits> {
    match offer.matrix_units.filter(|_| features.contains(COOPERATIVE_F16))? {
        MatrixUnits::Tiles8Repeated if !options.force_matrix_units => None,
        MatrixUnits::Tiles8Repeated if !options.metal_rules => {
            Some(MatrixUnits::Tiles8RepeatedInPairs)
        }
        kind => Some(kind),
    }
}

/// Refuses limits that no choice of kernels fits. wgpu's `downlevel_defaults` pass.
pub(super) fn check(limits: &Limits) -> Result<()> {
    macro_rules! need {
        ($($limit:ident $compare:tt $bound:expr),*) => {$(
            if !(u64::from(limits.$limit) $compare u64::from($bound)) {
                let (limit, given, bound) = (stringify!($limit), limits.$limit, $bound);
                return Err(Error::Device {
                    reason: format!(
                        "its limit `{limit}` is {given}, and kernels need {} {bound}; \
                         `Device::raise_descriptor` asks for enough",
                        stringify!($compare)
                    ),
                });
            }
        )*};
    }
    let least = Limits::downlevel_defaults();
    need!(
        max_compute_invocations_per_workgroup >= THREADS,
        max_compute_workgroup_size_x >= THREADS,
        max_compute_workgroups_per_dimension >= least.max_compute_workgroups_per_dimension,
        max_compute_workgroup_storage_size >= least.max_compute_workgroup_storage_size,
        max_storage_buffers_per_shader_stage >= least.max_storage_buffers_per_shader_stage,
        max_storage_buffer_binding_size >= ALIGNMENT,
        max_buffer_size >= 1u64 << 20,
        max_uniform_buffer_binding_size >= MAX_ARG_BYTES,
        // A user's kernel has two: its uniforms, and the lengths of its tensors.
        max_uniform_buffers_per_shader_stage >= 2u32,
        max_dynamic_uniform_buffers_per_pipeline_layout >= 2u32,
        min_storage_buffer_offset_alignment <= ALIGNMENT,
        min_uniform_buffer_offset_alignment <= ALIGNMENT
    );
    Ok(())
}
