//! What only an adapter can tell about a device.
//!
//! wgpu gives no way from a device to its adapter. So `Device::raise_descriptor`, which sees the adapter, notes what
//! it offers, and `Device::from_wgpu` finds that note by the adapter's description.

use std::sync::Mutex;

use torch_shaders::MatrixUnits;
use wgpu::{AdapterInfo, CooperativeScalarType, Features};

use crate::util::lock;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Offer {
    /// All of the adapter's features, which a device may not have asked for.
    pub(super) features: Features,
    /// Its matrix units, if kernels are written for their kind.
    pub(super) matrix_units: Option<MatrixUnits>,
}

/// One for each adapter that a descriptor was raised for.
static NOTED: Mutex<Vec<(AdapterInfo, Offer)>> = Mutex::new(Vec::new());

impl Offer {
    pub(super) fn of(adapter: &wgpu::Adapter) -> Self {
        let info = adapter.get_info();
        let tiles = adapter.cooperative_matrix_properties();
        let has_tiles_of = |side| {
            tiles.iter().any(|tile| {
                [tile.m_size, tile.n_size, tile.k_size] == [side; 3]
                    && tile.ab_type == CooperativeScalarType::F16
                    && tile.cr_type == CooperativeScalarType::F32
            })
        };
        // wgpu gives every GPU on Metal subgroups of 4 to 64. Apple's own have 32.
        let is_apple = info.backend == wgpu::Backend::Metal && info.name.starts_with("Apple");
        let matrix_units = match [info.subgroup_min_size, info.subgroup_max_size] {
            [32, 32] if has_tiles_of(16) => Some(MatrixUnits::Tiles16),
            [32 | 64, 64] if has_tiles_of(16) => Some(MatrixUnits::Tiles16InPairs),
            _ if is_apple && has_tiles_of(8) => Some(MatrixUnits::Tiles8),
            [_, 1..32] if has_tiles_of(8) => Some(MatrixUnits::Tiles8Repeated),
            _ => None,
        };
        Self { features: adapter.features(), matrix_units }
    }

    pub(super) fn note(self, adapter: AdapterInfo) {
        let mut noted = lock(&NOTED);
        noted.retain(|(known, _)| *known != adapter);
        noted.push((adapter, self));
    }

    /// The offer of a device's adapter, if that is given or was noted.
    pub(super) fn find(device: &wgpu::Device, adapter: Option<&wgpu::Adapter>) -> Option<Self> {
        let info = device.adapter_info();
        let noted = || lock(&NOTED).iter().find(|(known, _)| *known == info).map(|it| it.1);
        let offer = adapter.map(Self::of).or_else(noted);
        if offer.is_none() && device.features().contains(Features::EXPERIMENTAL_COOPERATIVE_MATRIX)
        {
            log::warn!(
                target: "torch",
                "torch-scope: matrix units go unused, since only the adapter knows their sizes; \
                 use `Device::raise_descriptor`, or give the adapter to `Device::from_wgpu_with`"
            );
        }
        offer
    }
}

#[cfg(test)]
mod tests {
    use super::Offer;

    #[test]
    fn a_device_from_a_raised_descriptor_finds_its_adapters_offer() {
        let instance = wgpu::Instance::default();
        let adapter = pollster::block_on(instance.request_adapter(&Default::default())).unwrap();
        let descriptor = crate::Device::raise_descriptor(&adapter, Default::default());
        let (device, queue) = pollster::block_on(adapter.request_device(&descriptor)).unwrap();
        assert_eq!(Offer::find(&device, None), Some(Offer::of(&adapter)));
        // Some drivers hang when a device is destroyed while other tests are at work.
        std::mem::forget((instance, device, queue));
    }
}
