//! A command encoder whose dispatches share compute passes.

use super::DebugGroup;
use crate::gpu::Gpu;

/// What wgpu makes of a pass: one command buffer for the pass, and one for its barriers.
const PER_PASS: u32 = 2;

pub(super) struct Encoder {
    /// The pass that is open. It comes first so that it ends before its encoder is dropped.
    pass: Option<wgpu::ComputePass<'static>>,
    raw: wgpu::CommandEncoder,
    /// The label of the passes that begin from now on.
    pub(super) pass_label: Option<String>,
    /// Those that are open in the pass, the outermost first. A pass cannot end inside one.
    groups: Vec<DebugGroup>,
    /// The command buffers that wgpu will make of our commands.
    pub(super) command_buffers: u32,
    /// Whether the last command was a copy, which the next copy shares a command buffer with.
    is_copying: bool,
    /// The [receipts](crate::gpu::Receipts) that have been issued.
    pub(super) receipts: u32,
    lacks_receipt: bool,
}

impl Encoder {
    pub(super) fn new(raw: wgpu::CommandEncoder) -> Self {
        let (pass, pass_label, groups, command_buffers, receipts) = Default::default();
        Self {
            pass,
            raw,
            pass_label,
            groups,
            command_buffers,
            is_copying: false,
            receipts,
            lacks_receipt: true,
        }
    }

    /// The open pass, or a new one.
    pub(super) fn pass(&mut self) -> &mut wgpu::ComputePass<'static> {
        self.lacks_receipt = true;
        match self.pass {
            Some(ref mut pass) => pass,
            None => self.begin_pass(None),
        }
    }

    pub(super) fn begin_pass(
        &mut self,
        timestamp_writes: Option<wgpu::ComputePassTimestampWrites>,
    ) -> &mut wgpu::ComputePass<'static> {
        self.end_pass();
        (self.command_buffers, self.is_copying) = (self.command_buffers + PER_PASS, false);
        let descriptor =
            wgpu::ComputePassDescriptor { label: self.pass_label.as_deref(), timestamp_writes };
        self.pass.insert(self.raw.begin_compute_pass(&descriptor).forget_lifetime())
    }

    /// Closes and opens debug groups, until the next dispatch is inside just these.
    pub(super) fn enter_groups(&mut self, groups: &[DebugGroup]) {
        let kept =
            self.groups.iter().zip(groups).take_while(|(open, wanted)| open == wanted).count();
        self.leave_groups(kept);
        groups[kept..].iter().for_each(|group| self.pass().push_debug_group(&group.name));
        self.groups.extend_from_slice(&groups[kept..]);
    }

    fn leave_groups(&mut self, kept: usize) {
        if let Some(pass) = &mut self.pass {
            self.groups.drain(kept..).for_each(|_| pass.pop_debug_group());
        }
    }

    pub(super) fn end_pass(&mut self) {
        self.leave_groups(0);
        self.pass = None;
    }

    /// The encoder itself, for copies out that change no tensor.
    pub(super) fn copies(&mut self) -> &mut wgpu::CommandEncoder {
        self.end_pass();
        self.command_buffers += u32::from(!std::mem::replace(&mut self.is_copying, true));
        &mut self.raw
    }

    /// The encoder itself, for any copies and at most one pass.
    pub(super) fn commands(&mut self) -> &mut wgpu::CommandEncoder {
        self.end_pass();
        (self.command_buffers, self.lacks_receipt) = (self.command_buffers + PER_PASS, true);
        self.is_copying = false;
        &mut self.raw
    }

    /// The encoder itself, for callbacks.
    pub(super) fn raw(&self) -> &wgpu::CommandEncoder {
        &self.raw
    }

    /// Issues a receipt, unless the last one covers all the work.
    pub(super) fn sign(&mut self, gpu: &Gpu) {
        if self.lacks_receipt && gpu.wants_receipts {
            self.leave_groups(0);
            gpu.receipts.issue(self.pass());
            (self.receipts, self.lacks_receipt) = (self.receipts + 1, false);
        }
    }

    pub(super) fn into_raw(mut self) -> wgpu::CommandEncoder {
        self.end_pass();
        self.raw
    }
}
