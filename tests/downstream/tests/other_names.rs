//! No crate is called `torch` here, and the user's own items take the names that an expansion wants.

#![allow(dead_code, non_camel_case_types)]

mod renamed {
    use tensors::prelude::*;

    #[derive(Escape)]
    #[escape(crate = tensors)]
    struct Out<T>(T);

    #[profiled(crate = tensors)]
    #[scoped(crate = tensors)]
    fn shifted(x: &tensors::Tensor) -> Out<Tensor> {
        let one: Temp = tensors::ones([]);
        escape!(Out(x + one))
    }

    #[test]
    fn the_dependency_is_renamed() {
        let Out(x) = shifted(&tensors::scalar(1));
        // A block needs the option only to have its creators rewritten.
        let x = scope!(<x> { escape!(x * 2) });
        let x = scope!(crate = tensors, <x> { escape!(tensors::ones([]) + x) });
        assert_eq!(x.to_vec::<f32>(), [5.0]);
    }
}

mod re_exported {
    use engine::compute::Tensor;

    #[engine::compute::profiled(crate = engine::compute)]
    #[engine::compute::scoped(try, crate = engine::compute)]
    fn shifted(x: &Tensor) -> engine::compute::Result<Tensor> {
        engine::compute::profile_span!("inner");
        Ok(engine::compute::escape!(engine::compute::ones([]) + x))
    }

    #[test]
    fn the_library_is_reached_through_an_engine() {
        assert_eq!(shifted(&Tensor::scalar(1)).unwrap().to_vec::<f32>(), [2.0]);
    }
}

mod crowded {
    use tensors::{Escape, Tensor, escape, lift, profiled, scoped, try_scope};

    mod core {}
    mod std {}
    struct Result;
    struct Option;
    struct Ok;
    struct Err;
    struct Some;
    struct Guard;
    const ARENA: i32 = 100;

    fn scope(by: i32) -> i32 {
        by + ARENA
    }

    mod other {
        macro_rules! escape {
            ($value:expr) => {
                $value + 1000
            };
        }
        pub(super) use escape;
    }

    #[derive(Escape)]
    #[escape(crate = tensors)]
    enum Out<T> {
        Owned(T),
    }

    #[profiled(crate = tensors)]
    #[scoped(try, crate = tensors, budget = ARENA * 100)]
    fn sum(this_scope: &Tensor, a_temp_without_escape: i32) -> tensors::Result<Out<Tensor>> {
        let (scope, value, error) = (scope(a_temp_without_escape), 10, other::escape!(0));
        'scope: loop {
            if value > 0 {
                break 'scope;
            }
        }
        let inner = try_scope!({ escape!(this_scope + scope + value + error) })?;
        tensors::Result::Ok(escape!(Out::Owned(lift!(inner))))
    }

    #[test]
    fn the_users_names_do_not_collide_with_ours() {
        let Out::Owned(total) = sum(&tensors::scalar(1), 2).unwrap();
        assert_eq!(total.item::<i32>(), 1113);
    }
}
