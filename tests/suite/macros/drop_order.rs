//! Arguments, locals and temporaries drop in the same order with an attribute as without.

use std::cell::RefCell;

use torch::prelude::*;

type Log = RefCell<Vec<&'static str>>;

struct Noisy<'a>(&'static str, &'a Log);

impl Drop for Noisy<'_> {
    fn drop(&mut self) {
        self.1.borrow_mut().push(self.0);
    }
}

/// Defines the same method under some attributes, and gives the order that it drops things in.
macro_rules! order {
    ($(#[$attr:meta])* $($async:ident)?, $finish:expr) => {{
        struct Receiver<'a>(Noisy<'a>);
        impl<'a> Receiver<'a> {
            $(#[$attr])*
            #[allow(clippy::unused_async, clippy::unnecessary_wraps, clippy::needless_pass_by_value)]
            $($async)? fn run(self, used: Noisy<'a>, _: Noisy<'a>, (part, _): (Noisy<'a>, Noisy<'a>), _unused: Noisy<'a>, maybe: Noisy<'a>) -> torch::Result<usize> {
                let (_first, _second) = (Noisy("first", self.0.1), Noisy("second", used.1));
                if part.0.is_empty() {
                    drop(maybe);
                }
                Ok(Noisy("temporary", part.1).0.len())
            }
        }
        let log = Log::default();
        let noisy = |name| Noisy(name, &log);
        let call = Receiver(noisy("self")).run(noisy("used"), noisy("ignored"), (noisy("part"), noisy("rest")), noisy("unused"), noisy("maybe"));
        $finish(call).unwrap();
        log.take()
    }};
}

#[test]
fn in_plain_functions() {
    use std::convert::identity;
    let bare = order!(, identity);
    assert_eq!(bare.len(), 10);
    assert_eq!(order!(#[scoped], identity), bare);
    assert_eq!(order!(#[profiled], identity), bare);
    assert_eq!(order!(#[profiled] #[scoped(try)], identity), bare);
}

#[test]
fn in_async_functions() {
    let bare = order!(async, pollster::block_on);
    assert_eq!(order!(#[profiled] async, pollster::block_on), bare);
    assert_eq!(order!(#[scoped] #[profiled] async, pollster::block_on), bare);
}
