use torch::prelude::*;

fn main() {
    scope!({
        let mut outer = torch::ones([3]);
        try_scope!({ outer = outer + torch::ones([3]) }).unwrap();
        println!("{outer}");
    });
}
