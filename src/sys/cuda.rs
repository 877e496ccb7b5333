//! Calls into NVIDIA's driver, which is loaded at run time.

/// The UUID of each device, in the order in which CUDA numbers them. The name without a version may be the toolkit's stub.
pub fn cuda_uuids() -> Option<Vec<u128>> {
    // SAFETY: the signatures are those of NVIDIA's `cuda.h`, each pointer is to a local of the type that it names there,
    // and the library is never unloaded.
    unsafe {
        let driver = std::mem::ManuallyDrop::new(libloading::Library::new("libcuda.so.1").ok()?);
        let start = driver.get::<unsafe extern "C" fn(u32) -> i32>(b"cuInit").ok()?;
        let device_at = driver.get::<unsafe extern "C" fn(*mut i32, i32) -> i32>(b"cuDeviceGet").ok()?;
        let uuid_of = driver.get::<unsafe extern "C" fn(*mut [u8; 16], i32) -> i32>(b"cuDeviceGetUuid").ok()?;
        let uuid_at = |index: u8| {
            let (mut device, mut uuid) = (0, [0; 16]);
            (device_at(&mut device, index.into()) == 0 && uuid_of(&mut uuid, device) == 0)
                .then(|| u128::from_be_bytes(uuid))
        };
        (start(0) == 0).then(|| (0..u8::MAX).map_while(uuid_at).collect())
    }
}
