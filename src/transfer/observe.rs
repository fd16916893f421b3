//! Tells the counters of each copy.

use super::call::Call;
use super::plan::Plan;
use crate::counters::TRANSFERS;

/// Notes a copy that has been carried out or queued.
pub(super) fn note(call: &Call, plan: &Plan) {
    let _ = call.site();
    call.queue().note_path(plan.path());
    for leg in &plan.legs {
        TRANSFERS.record(leg.path.route(), leg.shape.size());
    }
}
