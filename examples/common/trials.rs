//! The variants that tuning tries.

/// Prints the time of each variant that `Device::tune` tries from now on.
pub(crate) fn show() {
    struct Trials;

    impl log::Log for Trials {
        fn enabled(&self, metadata: &log::Metadata) -> bool {
            metadata.target() == "torch::tuning"
        }

        fn log(&self, record: &log::Record) {
            if self.enabled(record.metadata()) {
                eprintln!("  {}", record.args());
            }
        }

        fn flush(&self) {}
    }

    log::set_logger(&Trials).expect("there is no other logger");
    log::set_max_level(log::LevelFilter::Debug);
}
