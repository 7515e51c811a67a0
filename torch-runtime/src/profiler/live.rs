//! What an overlay shows of a device besides its frames. None of it waits for the GPU, or is used up by a look.

use crate::device::Device;
use crate::diagnostics::Watched;
use crate::memory::FaultCount;
use crate::util::lock;

impl Device {
    /// The [default device](Self::current), unless that has yet to be opened. An overlay should not be what opens it.
    pub fn try_current() -> Option<Self> {
        Self::current_if_open()
    }

    /// The values that last arrived from each [`watch`](crate::Temp::watch), in the order of their names. They come a frame or
    /// so after their work has run, and by the end of a [`synchronize`](Self::synchronize). The latest 256 names are kept.
    pub fn watched(&self) -> Vec<Watched> {
        self.executor().look_for_deliveries();
        lock(&self.debugging().watched).by_name()
    }

    /// Each op that has raised a [fault](crate::Fault) so far, the earliest first, up to 256 of them. Unlike
    /// [`take_faults`](Self::take_faults), it includes those that reads have given, and takes none away.
    pub fn fault_counts(&self) -> Vec<FaultCount> {
        self.executor().look_for_faults();
        self.executor().memory.fault_counts()
    }
}
