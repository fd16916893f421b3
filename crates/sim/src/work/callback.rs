//! Host functions. Those of all streams share one thread, as the driver's may.

use std::sync::{Arc, LazyLock};

use super::line::Line;
use super::op::Op;
use crate::entry::IN_CALLBACK;
use crate::error::Error;
use crate::state::{self, Handle};

static CALLBACKS: LazyLock<Arc<Line>> = LazyLock::new(Arc::default);

driver_calls! {
    fn cuLaunchHostFunc(stream: Handle, function: Option<extern "C" fn(usize)>, data: usize) {
        let function = function.ok_or(Error::INVALID_VALUE)?;
        let mut driver = state::lock();
        let stream = driver.stream_for_work(stream)?;
        let op = Op::new([], move || {
            let call = CALLBACKS.push(move || {
                IN_CALLBACK.set(true);
                function(data);
                IN_CALLBACK.set(false);
            });
            call.wait();
            Ok(())
        });
        driver.submit(stream, op).map(drop)
    }
}
