//! ONNX models as assets.

use std::collections::HashMap;
use std::io;

use bevy::asset::io::Reader;
use bevy::asset::{AssetLoader, AssetPath, LoadContext};
use bevy::prelude::*;
use torch_onnx::{Model, Options};

use crate::TorchDevice;

/// A model that the asset server has loaded onto the default device.
#[derive(Asset, TypePath, Clone, Debug, Deref)]
pub struct OnnxModel(Model);

/// Loads `.onnx` files as [`OnnxModel`]s. Add it after [`TorchPlugin`](crate::TorchPlugin).
///
/// With Bevy's feature `file_watcher`, a model is loaded again when its file or its external data
/// changes. If that fails, the old model stays. All are loaded again when Bevy replaces a lost device.
///
/// ```no_run
/// use bevy::prelude::*;
/// use torch_bevy::{OnnxModel, OnnxPlugin, TorchPlugin};
///
/// #[derive(Resource)]
/// struct Policy(Handle<OnnxModel>);
///
/// fn load(mut commands: Commands, server: Res<AssetServer>) {
///     commands.insert_resource(Policy(server.load("policy.onnx")));
/// }
///
/// fn think(policy: Res<Policy>, models: Res<Assets<OnnxModel>>) -> Result {
///     let Some(model) = models.get(&policy.0) else { return Ok(()) };
///     let _actions = model.run([("obs", &torch::zeros([100, 26]))])?;
///     Ok(())
/// }
///
/// App::new()
///     .add_plugins((DefaultPlugins, TorchPlugin, OnnxPlugin::default()))
///     .add_systems(Startup, load)
///     .add_systems(Update, think)
///     .run();
/// ```
#[derive(Clone, Debug, Default)]
pub struct OnnxPlugin {
    options: Options,
}

impl OnnxPlugin {
    /// Loads every model with these options.
    pub fn new(options: Options) -> Self {
        Self { options }
    }
}

impl Plugin for OnnxPlugin {
    fn build(&self, app: &mut App) {
        assert!(
            app.is_plugin_added::<crate::TorchPlugin>(),
            "add `OnnxPlugin` after `TorchPlugin`"
        );
        app.init_asset::<OnnxModel>().preregister_asset_loader::<Loader>(&["onnx"]);
        app.add_systems(First, reload_on_a_new_device);
    }

    /// Loads wait until here, where the default device has become Bevy's.
    fn finish(&self, app: &mut App) {
        app.register_asset_loader(Loader(self.options.clone()));
    }
}

fn reload_on_a_new_device(
    device: Option<Res<TorchDevice>>,
    models: Res<Assets<OnnxModel>>,
    server: Res<AssetServer>,
) {
    if device.is_some_and(|device| device.is_changed() && !device.is_added()) {
        models.ids().filter_map(|id| server.get_path(id)).for_each(|path| server.reload(path));
    }
}

#[derive(TypePath)]
struct Loader(Options);

impl AssetLoader for Loader {
    type Asset = OnnxModel;
    type Settings = ();
    type Error = BevyError;

    async fn load(
        &self,
        reader: &mut dyn Reader,
        (): &(),
        context: &mut LoadContext<'_>,
    ) -> Result<OnnxModel> {
        let (path, mut bytes) = (context.path().clone(), Vec::new());
        reader.read_to_end(&mut bytes).await?;
        // Parsing cannot wait for a file. So it stops at one that it lacks, and starts again with that.
        let mut external = HashMap::<String, Vec<u8>>::new();
        loop {
            let mut lacking = None;
            let model = self.0.from_bytes(&path.to_string(), &bytes[..], |name| {
                external.get(name).cloned().ok_or_else(|| {
                    lacking = Some(name.to_owned());
                    io::ErrorKind::NotFound.into()
                })
            });
            let Some(name) = lacking else { return Ok(OnnxModel(model?)) };
            let beside = AssetPath::from_path_buf(path.path().with_file_name(&name));
            let data =
                context.read_asset_bytes(beside.with_source(path.source().clone_owned())).await?;
            external.insert(name, data);
        }
    }

    fn extensions(&self) -> &[&str] {
        &["onnx"]
    }
}
