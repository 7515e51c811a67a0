//! The Trace Event format, which Perfetto and `chrome://tracing` open.

use std::path::Path;

use super::Profile;
use super::json::{Text, list, micros, save};
use crate::error::Result;

const CPU: u32 = 1;
const GPU: u32 = 2;

impl Profile {
    /// Writes [`to_chrome_trace`](Self::to_chrome_trace) to a file.
    pub fn export_chrome_trace(&self, path: impl AsRef<Path>) -> Result<()> {
        save(path.as_ref(), self.to_chrome_trace())
    }

    /// A trace with a track for each thread's spans, one for the GPU's kernels, and a memory counter.
    pub fn to_chrome_trace(&self) -> String {
        let names = [(CPU, "CPU"), (GPU, "GPU")].map(|(pid, name)| {
            format!(r#"{{"ph":"M","name":"process_name","pid":{pid},"args":{{"name":"{name}"}}}}"#)
        });
        let spans = self.spans.iter().filter_map(|span| {
            let (name, thread, start, length) = (Text(&span.name), span.thread + 1, micros(span.start), micros(span.cpu_time?));
            Some(format!(r#"{{"ph":"X","cat":"span","name":{name},"pid":{CPU},"tid":{thread},"ts":{start},"dur":{length}}}"#))
        });
        let kernels = self.kernels.iter().filter_map(|kernel| {
            let (name, start, length) = (Text(&kernel.name), micros(kernel.gpu.as_ref()?.start), micros(kernel.gpu_time()?));
            let (span, line) = (Text(kernel.span.map_or("", |at| &self.spans[at].name)), Text(kernel.location.to_string()));
            let args = format!(r#"{{"span":{span},"line":{line},"bytes":{},"flops":{}}}"#, kernel.bytes, kernel.flops);
            Some(format!(r#"{{"ph":"X","cat":"kernel","name":{name},"pid":{GPU},"tid":0,"ts":{start},"dur":{length},"args":{args}}}"#))
        });
        let memory = self.memory.iter().map(|sample| {
            let (time, active, pooled) = (micros(sample.time), sample.stats.active_bytes, sample.stats.pooled_bytes);
            format!(r#"{{"ph":"C","name":"memory","pid":{GPU},"ts":{time},"args":{{"active":{active},"pooled":{pooled}}}}}"#)
        });
        let events = list(names.into_iter().chain(spans).chain(kernels).chain(memory));
        format!(r#"{{"otherData":{{"torch-scope.version":1}},"traceEvents":{events}}}"#)
    }
}
