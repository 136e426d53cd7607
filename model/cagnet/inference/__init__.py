"""From a photo to its regions: encode, detect, name, select, decode. `pipeline` joins the steps."""
