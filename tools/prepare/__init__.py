"""`cineloom prepare`: from raw footage to a listing of captioned shots."""
