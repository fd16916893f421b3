//! The example in docs/ecosystem.md.

use candle_core::{Device, Result, Tensor};
use cuheap_candle::{TransferTo, safetensors};

fn add_tensor(model: &str, extra: &Tensor, gpu: &Device) -> Result<Tensor> {
    let mut tensors = safetensors::load(model, gpu)?; // a file, an index or a folder
    tensors.insert("extra".into(), extra.transfer_to(gpu)?);
    safetensors::save(&tensors, format!("{model}.new"))?;
    tensors["weight"].transfer_to(&Device::Cpu)
}

#[test]
fn the_example_runs() -> Result<()> {
    let (folder, ones) = (tempfile::tempdir()?, Tensor::new(&[1f32; 3], &Device::Cpu)?);
    let path = folder.path().join("model").display().to_string();
    ones.save_safetensors("weight", &path)?;
    for device in crate::devices() {
        assert_eq!(
            add_tensor(&path, &ones, &device)?.to_vec1::<f32>()?,
            [1.0; 3]
        );
        assert_eq!(safetensors::load(format!("{path}.new"), &device)?.len(), 2);
    }
    Ok(())
}
